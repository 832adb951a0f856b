//! The GSSAPI mechanism (RFC 4752), with a ticket from the default cache.

use libgssapi::context::{ClientCtx, CtxFlags, SecurityContext};
use libgssapi::credential::{Cred, CredUsage};
use libgssapi::name::Name;
use libgssapi::oid::{GSS_MECH_KRB5, GSS_NT_HOSTBASED_SERVICE, GSS_NT_KRB5_PRINCIPAL, OidSet};

use super::error::Error;

/// The bit of "no security layer". Kafka has no other, and leaves encryption to TLS.
const NO_LAYER: u8 = 1;

/// `exchange` sends a message to the broker, and returns its answer.
pub(super) fn log_in(
    service: &str,
    host: &str,
    principal: Option<&str>,
    mut exchange: impl FnMut(Vec<u8>) -> Result<Vec<u8>, Error>,
) -> Result<(), Error> {
    let name = |it: &str| Name::new(it.as_bytes(), Some(GSS_NT_KRB5_PRINCIPAL));
    let user = principal.map(name).transpose().map_err(failed)?;
    let kerberos = OidSet::singleton(GSS_MECH_KRB5).map_err(failed)?;
    let ticket = Cred::acquire(user.as_ref(), None, CredUsage::Initiate, Some(&kerberos));
    let broker = Name::new(format!("{service}@{host}").as_bytes(), Some(GSS_NT_HOSTBASED_SERVICE));
    let flags = CtxFlags::GSS_C_MUTUAL_FLAG | CtxFlags::GSS_C_INTEG_FLAG;
    let (ticket, broker) = (ticket.map_err(failed)?, broker.map_err(failed)?);
    let mut context = ClientCtx::new(Some(ticket), broker, flags, Some(GSS_MECH_KRB5));

    let mut answer = None;
    while !context.is_complete() {
        let message = context.step(answer.as_deref(), None).map_err(failed)?;
        answer = Some(exchange(message.map(|it| it.to_vec()).unwrap_or_default())?);
    }
    // The last answer has the layers that the broker offers, and the largest message that it takes.
    let offer = context.unwrap(&answer.unwrap_or_default()).map_err(failed)?;
    if !matches!(*offer, [layers, _, _, _] if layers & NO_LAYER != 0) {
        return Err(Error::failed("Kerberos: the broker asks for a security layer"));
    }
    let choice = context.wrap(false, &[NO_LAYER, 0, 0, 0]).map_err(failed)?;
    exchange(choice.to_vec()).map(drop)
}

fn failed(error: libgssapi::error::Error) -> Error {
    Error::failed(format!("Kerberos: {error}"))
}
