//! What a handler returns when it did not finish a record.

use std::any::Any;
use std::error::Error as StdError;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use lowmark_core::{Class, Classify};

const SHORT_TEXT_BYTES: usize = 1024;

type BoxError = Box<dyn StdError + Send + Sync>;

/// A failed attempt. Any error converts into one with `?`, and means "retry".
///
/// ```
/// use std::time::Duration;
/// use lowmark::{Failure, Record};
///
/// async fn handle(record: Record) -> Result<(), Failure> {
///     let text = str::from_utf8(record.payload().unwrap_or_default())
///         .map_err(Failure::permanent)?;
///     if text == "busy" {
///         return Err(Failure::retry_after("rate limited", Duration::from_secs(2)));
///     }
///     tokio::net::TcpStream::connect(text).await?;
///     Ok(())
/// }
/// ```
///
/// Its text goes to the log and into dead letters, so keep secrets and payloads out of it.
#[derive(Clone)]
#[must_use = "return it, or the record counts as finished"]
pub struct Failure(Arc<Classified>);

/// It is the first source of a [`FailureError`], because a wrapper such as anyhow's hides the
/// type of the error that it holds but not its sources.
#[derive(Debug)]
struct Classified {
    class: Class,
    error: BoxError,
}

/// How an attempt failed, as metrics and spans say it.
#[derive(Clone, Copy)]
pub(crate) enum Cause {
    Error,
    Timeout,
    Panic,
}

impl Cause {
    pub(crate) const ALL: [Self; 3] = [Self::Error, Self::Timeout, Self::Panic];

    pub(crate) fn name(self) -> &'static str {
        ["error", "timeout", "panic"][self as usize]
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the handler did not finish within {0:?}")]
struct TimedOut(Duration);

#[derive(Debug, thiserror::Error)]
#[error("{0}panicked: {1}")]
struct Panicked(&'static str, String);

impl Panicked {
    fn new(subject: &'static str, panic: &(dyn Any + Send)) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Self(subject, text.to_owned())
    }
}

impl Failure {
    /// No attempt at this record will succeed. By default the consumer stops; it can dead-letter
    /// or skip the record instead.
    pub fn permanent(error: impl Into<Box<dyn StdError + Send + Sync>> + 'static) -> Self {
        Self::new(Class::Permanent, boxed(error))
    }

    /// Retry after `delay`, in place of the back-off. It counts towards the attempt limit, as other failures do.
    pub fn retry_after(
        error: impl Into<Box<dyn StdError + Send + Sync>> + 'static,
        delay: Duration,
    ) -> Self {
        Self::new(Class::RetryAfter(delay), boxed(error))
    }

    /// Run the record again after `delay`. Its lane waits, and it holds no slot.
    ///
    /// This is no failed attempt. It is not logged, `on_failure` is not asked, and neither
    /// [`Record::attempt`](crate::Record::attempt) nor `max_attempts` counts it. Deferrals from many lanes
    /// slow the consumer down; see [`throttle_on_failure`](crate::Builder::throttle_on_failure).
    pub fn defer(delay: Duration) -> Self {
        Self::new(Class::Defer(delay), "the record is deferred".into())
    }

    /// Stop the consumer and leave the record unfinished, whatever the failure settings are.
    pub fn fatal(error: impl Into<Box<dyn StdError + Send + Sync>> + 'static) -> Self {
        Self::new(Class::Fatal, boxed(error))
    }

    /// Whether it was made by [`permanent`](Self::permanent).
    pub fn is_permanent(&self) -> bool {
        self.class() == Class::Permanent
    }

    /// Whether it was made by [`fatal`](Self::fatal).
    pub fn is_fatal(&self) -> bool {
        self.class() == Class::Fatal
    }

    /// Whether it was made by [`defer`](Self::defer).
    pub fn is_deferred(&self) -> bool {
        matches!(self.class(), Class::Defer(_))
    }

    /// The delay that was given to [`retry_after`](Self::retry_after) or [`defer`](Self::defer).
    pub fn delay(&self) -> Option<Duration> {
        if let Class::RetryAfter(delay) | Class::Defer(delay) = self.class() {
            Some(delay)
        } else {
            None
        }
    }

    /// Whether the handler ran past [`handler_timeout`](crate::Builder::handler_timeout).
    pub fn is_timeout(&self) -> bool {
        self.0.error.is::<TimedOut>()
    }

    /// Whether the handler, or the function of `lane_by`, panicked.
    pub fn is_panic(&self) -> bool {
        self.0.error.is::<Panicked>()
    }

    /// The first error of type `E` among this failure's error and its sources.
    pub fn downcast_ref<E: StdError + 'static>(&self) -> Option<&E> {
        self.errors().find_map(<dyn StdError>::downcast_ref)
    }

    /// Makes it a [`std::error::Error`]. When that is converted back, also from inside anyhow or a
    /// tower layer, it is as permanent or fatal as before.
    pub fn into_error(self) -> FailureError {
        FailureError(self)
    }

    pub(crate) fn timed_out(timeout: Duration) -> Self {
        TimedOut(timeout).into()
    }

    pub(crate) fn panicked(panic: Box<dyn Any + Send>) -> Self {
        Panicked::new("", &*panic).into()
    }

    pub(crate) fn lane_by_panicked(panic: Box<dyn Any + Send>) -> Self {
        Self::permanent(Panicked::new("lane_by ", &*panic))
    }

    /// Its text, as a dead letter's header and the list of stuck records have it.
    pub(crate) fn short_text(&self) -> String {
        let mut text = self.to_string();
        text.truncate(text.floor_char_boundary(SHORT_TEXT_BYTES));
        text
    }

    pub(crate) fn cause(&self) -> Cause {
        match (self.is_timeout(), self.is_panic()) {
            (true, _) => Cause::Timeout,
            (_, true) => Cause::Panic,
            _ => Cause::Error,
        }
    }

    fn new(class: Class, error: BoxError) -> Self {
        Self(Arc::new(Classified { class, error }))
    }

    /// The error and its sources, with each earlier failure replaced by its error.
    fn errors(&self) -> impl Iterator<Item = &(dyn StdError + 'static)> {
        sources(&*self.0.error).map(|e| e.downcast_ref::<Classified>().map_or(e, |c| &*c.error))
    }
}

#[doc(hidden)]
impl Classify for Failure {
    fn class(&self) -> Class {
        self.0.class
    }
}

fn sources<'a>(
    first: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(first), |&error| error.source())
}

fn boxed(error: impl Into<BoxError> + 'static) -> BoxError {
    let mut error = Some(error);
    // anyhow's own conversion would hide the error's type from `downcast_ref`.
    match (&mut error as &mut dyn Any).downcast_mut().and_then(Option::<anyhow::Error>::take) {
        Some(error) => error.reallocate_into_boxed_dyn_error_without_backtrace(),
        None => error.expect("only an anyhow error is taken").into(),
    }
}

impl<E: Into<Box<dyn StdError + Send + Sync>> + 'static> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = boxed(error);
        let earlier = sources(&*error).find_map(<dyn StdError>::downcast_ref::<Classified>);
        Self::new(earlier.map_or(Class::Retry, |earlier| earlier.class), error)
    }
}

/// The error and its sources, separated by colons.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = || {
            let mut text = self.0.error.to_string();
            for source in self.errors().skip(1).map(ToString::to_string) {
                // Many errors repeat their source in their own text.
                if !text.ends_with(&source) {
                    text = format!("{text}: {source}");
                }
            }
            text
        };
        // This is the user's code, and it runs on a worker that still holds its slot.
        let text = catch_unwind(AssertUnwindSafe(describe));
        f.write_str(text.as_deref().unwrap_or("an error that panics when it is displayed"))
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Failure").field(&self.0.class).field(&self.0.error).finish()
    }
}

impl fmt::Display for Classified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.class {
            Class::Retry | Class::RetryAfter(_) => "a failure to retry",
            Class::Defer(_) => "a deferral",
            Class::Permanent => "a permanent failure",
            Class::Fatal => "a fatal failure",
        })
    }
}

impl StdError for Classified {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.error.source()
    }
}

/// A [`Failure`] as a [`std::error::Error`]; see [`Failure::into_error`].
#[derive(Clone, Debug)]
pub struct FailureError(Failure);

impl fmt::Display for FailureError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.0.error.fmt(f)
    }
}

impl StdError for FailureError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.0.0)
    }
}
