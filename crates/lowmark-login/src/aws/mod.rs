//! MSK's IAM login: the settings.

#[cfg(feature = "aws")]
mod context;
#[cfg(feature = "aws")]
mod signer;

use crate::properties::{LoginError, Properties, refuse};

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Iam {
    /// The cluster's. Without it, AWS's variables and files say.
    region: Option<String>,
    profile: Option<String>,
    /// An access key's id and secret.
    key: Option<(String, String)>,
    session_token: Option<String>,
    role: Option<Role>,
}

#[derive(Clone, PartialEq, Eq)]
struct Role {
    arn: String,
    /// It never changes, because a broker refuses a renewed login that has another principal.
    session_name: String,
    external_id: Option<String>,
    sts_region: Option<String>,
}

impl Iam {
    pub(crate) fn read(properties: &Properties<'_>) -> Result<Self, LoginError> {
        const ID: &str = "sasl.aws.access.key.id";
        const SECRET: &str = "sasl.aws.secret.access.key";
        let region = |name| match properties.text(name) {
            Some(region) if !is_region(&region) => {
                refuse(name, "must be a region, such as eu-west-1")
            }
            region => Ok(region),
        };
        let key = match (properties.text(ID), properties.text(SECRET)) {
            (Some(_), None) => return refuse(SECRET, "is needed with an access key's id"),
            (None, Some(_)) => return refuse(ID, "is needed with a secret access key"),
            (id, secret) => id.zip(secret),
        };
        let role = |arn| {
            Ok(Role {
                arn,
                session_name: properties
                    .get("sasl.aws.role.session.name")
                    .unwrap_or("lowmark")
                    .into(),
                external_id: properties.text("sasl.aws.role.external.id"),
                sts_region: region("sasl.aws.sts.region")?,
            })
        };
        let of_brokers = || region_of(properties.get("bootstrap.servers")?).map(String::from);
        Ok(Self {
            region: region("sasl.aws.region")?.or_else(of_brokers),
            profile: properties.text("sasl.aws.profile"),
            session_token: key.as_ref().and_then(|_| properties.text("sasl.aws.session.token")),
            key,
            role: properties.text("sasl.aws.role.arn").map(role).transpose()?,
        })
    }
}

fn is_region(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-')) && text.contains('-')
}

/// MSK's hosts have their region after `kafka` or `kafka-serverless`.
fn region_of(brokers: &str) -> Option<&str> {
    brokers.split([',', ' ']).find_map(|broker| {
        let (_, end) = broker.rsplit_once(".kafka.").or(broker.rsplit_once(".kafka-serverless."))?;
        let (region, domain) = end.split_once('.')?;
        let is_aws = ["amazonaws.com", "api.aws", "on.aws"].iter().any(|it| domain.starts_with(it));
        (is_aws && is_region(region)).then_some(region)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_region_is_in_the_name_of_an_msk_broker() {
        for (brokers, region) in [
            ("b-1.shop.a1b2c3.c2.kafka.eu-west-1.amazonaws.com:9098,b-2:9098", Some("eu-west-1")),
            ("boot-a1b2.c1.kafka-serverless.us-east-2.amazonaws.com:9098", Some("us-east-2")),
            ("b-1.kafka.a1b2c3.c2.kafka.cn-north-1.amazonaws.com.cn:9098", Some("cn-north-1")),
            ("b-1.kafka.my-team.example.com:9098", None),
        ] {
            assert_eq!(region_of(brokers), region);
        }
    }
}
