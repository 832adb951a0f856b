//! The latest token of one source, for all the clients that log in with it.

use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, SystemTime};

use lowmark_core::{Backoff, Cause, ClientError as Error, LONGEST_WAIT};
use parking_lot::{Condvar, Mutex};

use crate::properties::{LoginError, Properties};
use crate::renewal::Renewal;
use crate::source::Source;
use crate::token::Token;

const RETRY: Backoff = Backoff { first: Duration::from_millis(250), cap: Duration::from_secs(10) };
/// The part of a token's lifetime after which the next one is fetched, as in the Java client.
const RENEW_AT: f64 = 0.8;

/// The handles that have a source. As in Java's `LoginManager`, clients with the same login share
/// their tokens, because a token service limits its requests or charges for them.
static IN_USE: Mutex<Vec<Weak<Inner>>> = Mutex::new(Vec::new());

/// It is told of each token and each failure to get one, for as long as it returns `true`.
type Listener = Box<dyn Fn(Result<&Token, &Error>) -> bool + Send>;

/// Holds the latest token. Clones share it.
///
/// The default one has no source, and gets its tokens through [`supply`](Self::supply).
#[derive(Clone, Default)]
pub struct TokenHandle(Arc<Inner>);

#[derive(Default)]
struct Inner {
    source: Option<Source>,
    renewal: OnceLock<Option<Renewal>>,
    latest: Arc<Latest>,
}

/// What the handles share with the thread that renews their token.
#[derive(Default)]
struct Latest {
    state: Mutex<State>,
    changed: Condvar,
    /// Its lock comes before that of `state`, and keeps the listeners' calls in order.
    listeners: Mutex<Vec<Listener>>,
}

#[derive(Clone, Default)]
struct State {
    token: Option<Token>,
    /// Why the last try failed, if it did.
    problem: Option<Error>,
    failures: u32,
}

impl TokenHandle {
    /// The tokens that a client's properties ask for: OIDC, MSK IAM or unsigned ones. It is `None`
    /// if they need no tokens, or name no source. IAM reads its region from `bootstrap.servers`.
    ///
    /// This uses no network. From the handle's first use until its last clone is dropped, a thread
    /// renews the token, and repeats a request that fails.
    pub fn for_properties<'a>(
        properties: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Option<Self>, LoginError> {
        let source @ Some(_) = Source::read(&Properties::new(properties))? else { return Ok(None) };
        let mut in_use = IN_USE.lock();
        in_use.retain(|inner| inner.strong_count() > 0);
        let same = in_use.iter().filter_map(Weak::upgrade).find(|inner| inner.source == source);
        Ok(Some(Self(same.unwrap_or_else(|| {
            let inner = Arc::new(Inner { source, ..Inner::default() });
            in_use.push(Arc::downgrade(&inner));
            inner
        }))))
    }

    /// Takes the result of a request for a token, and returns how long to wait before the next.
    #[must_use]
    pub fn supply(&self, result: Result<Token, Error>) -> Duration {
        self.0.latest.supply(result)
    }

    /// Waits for a token that has not expired. Only if there has never been one, and the service
    /// refuses the client, does it give up at once, with [`Cause::Refused`].
    pub fn wait(&self, timeout: Duration) -> Result<Token, Error> {
        let Latest { state, changed, .. } = self.start();
        let valid = |state: &State| state.token.clone().filter(Token::is_valid);
        let is_refused =
            |state: &State| state.problem.as_ref().is_some_and(|it| it.cause == Cause::Refused);
        let mut state = state.lock();
        changed.wait_while_for(&mut state, |it| valid(it).is_none() && !is_refused(it), timeout);
        let late = || without_token(Error::new(Cause::Transient, "its source has not answered"));
        valid(&state).ok_or_else(|| state.problem.clone().unwrap_or_else(late))
    }

    /// Tells `listener` of the present token and problem, and of each later one, until it returns
    /// `false`. It must not call this handle.
    pub fn listen(&self, listener: impl Fn(Result<&Token, &Error>) -> bool + Send + 'static) {
        let latest = self.start();
        let mut listeners = latest.listeners.lock();
        let State { token, problem, .. } = latest.state.lock().clone();
        let mut present =
            token.iter().filter(|it| it.is_valid()).map(Ok).chain(problem.iter().map(Err));
        if present.all(&listener) {
            listeners.push(Box::new(listener));
        }
    }

    fn start(&self) -> &Latest {
        let Inner { source, renewal, latest } = &*self.0;
        renewal.get_or_init(|| {
            let latest = latest.clone();
            Some(Renewal::start(source.clone()?, move |result| latest.supply(result)))
        });
        latest
    }
}

impl Latest {
    fn supply(&self, result: Result<Token, Error>) -> Duration {
        let check = |token: Token| match token.check() {
            Ok(()) => Ok(token),
            Err(why) => Err(Error::new(Cause::Transient, why)),
        };
        let mut result = result.and_then(check).map_err(without_token);
        let mut listeners = self.listeners.lock();
        let mut state = self.state.lock();
        let wait = match &mut result {
            Ok(token) => {
                *state = State { token: Some(token.clone()), ..State::default() };
                let lifetime = token.expires.duration_since(SystemTime::now()).unwrap_or_default();
                lifetime.min(LONGEST_WAIT).mul_f64(RENEW_AT).max(RETRY.first)
            }
            Err(error) => {
                // A login that has worked is tried again, as after a broker's refusal.
                if state.token.is_some() {
                    error.cause = Cause::Transient;
                }
                state.problem = Some(error.clone());
                state.failures = state.failures.saturating_add(1);
                RETRY.delay(state.failures, fastrand::f64())
            }
        };
        drop(state);
        listeners.retain(|listener| listener(result.as_ref()));
        self.changed.notify_all();
        wait
    }
}

fn without_token(error: Error) -> Error {
    error.context("no OAUTHBEARER token")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token(life: Duration) -> Token {
        let (value, principal) = ("secret".into(), "ann".into());
        Token { value, principal, expires: SystemTime::now() + life, extensions: Vec::new() }
    }

    #[test]
    fn a_refusal_is_final_only_before_the_first_token() {
        let (handle, hour) = (TokenHandle::default(), Duration::from_secs(3600));
        let causes = Arc::new(Mutex::new(Vec::new()));
        let heard = causes.clone();
        handle.listen(move |result| {
            heard.lock().push(result.err().map(|error| error.cause));
            true
        });
        let refusal = || Err(Error::new(Cause::Refused, "401"));
        assert!(handle.supply(refusal()) <= RETRY.first);
        assert_eq!(handle.wait(hour).err().unwrap().message, "no OAUTHBEARER token: 401");
        assert!((2870..=2880).contains(&handle.supply(Ok(token(hour))).as_secs()));
        assert!(handle.supply(refusal()) <= RETRY.first);
        assert_eq!(handle.wait(hour).unwrap().value, "secret");
        assert_eq!(*causes.lock(), [Some(Cause::Refused), None, Some(Cause::Transient)]);
    }

    #[cfg(feature = "tls")]
    #[test]
    fn clients_with_one_login_share_a_source_that_ends_with_the_last() {
        let handle = |config| {
            let properties = [
                ("security.protocol", "SASL_SSL"),
                ("sasl.mechanisms", "OAUTHBEARER"),
                ("enable.sasl.oauthbearer.unsecure.jwt", "true"),
                ("sasl.oauthbearer.config", config),
            ];
            TokenHandle::for_properties(properties).unwrap().unwrap()
        };
        let [ann, same, bob] = ["principal=ann", "principal=ann", "principal=bob"].map(handle);
        assert!(Arc::ptr_eq(&ann.0, &same.0));
        assert_eq!(bob.wait(Duration::from_secs(60)).unwrap().principal, "bob");
        // The listener is dropped with what the thread holds.
        let (sender, ended) = std::sync::mpsc::channel();
        bob.listen(move |_| sender.send(()).is_ok());
        drop(bob);
        assert_eq!(ended.iter().count(), 1);
    }
}
