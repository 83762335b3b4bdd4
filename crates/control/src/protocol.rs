//! Requests and replies: one JSON object on each line.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The protocol's version. Commands and fields are added without raising it.
pub const VERSION: u64 = 1;

/// What a client asks for. Each line names what the reply carries.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Request {
    /// A [`Status`](crate::Status).
    Status {
        /// Leaves out the QPs, of which there may be many.
        #[serde(default)]
        brief: bool,
    },
    /// A [`Why`](crate::Why).
    Why {
        /// Forgets the failures once they are reported, but not the sanitizer's findings.
        #[serde(default)]
        clear: bool,
    },
    /// A [`Why`](crate::Why) with the sanitizer's findings alone, which are then forgotten.
    TakeMisuses {},
    /// Nothing. Pulls a port's cable, or plugs it in.
    Link {
        /// The guest's name.
        guest: String,
        /// The port, from 1.
        port: u8,
        /// Whether the cable is to be plugged in.
        up: bool,
    },
    /// The new [`Fault`](crate::Fault).
    FaultAdd {
        /// See [`Rule`](crate::Rule).
        rule: String,
    },
    /// Every [`Fault`](crate::Fault).
    FaultList {},
    /// Each [`Fault`](crate::Fault) that was removed.
    FaultClear {
        /// The rule to remove, or else all.
        id: Option<u32>,
    },
    /// Nothing. Turns chaos on or off.
    Chaos {
        /// Without one, chaos ends.
        seed: Option<u64>,
    },
    /// Nothing. Puts the rules and chaos of the start back, plugs every cable in, and empties `Why`.
    Reset {},
    /// Nothing. Makes the present rules and chaos those of the start.
    MarkStart {},
    /// Nothing, and then pcapng until the client closes its side for writing.
    Capture {
        /// Traffic that any [`Selector`](crate::Selector) matches is taken; all, if there is none.
        #[serde(default)]
        filters: Vec<String>,
        /// The most bytes to keep of each packet; zero keeps all.
        #[serde(default)]
        snap_length: u32,
        /// Traffic waits for the client, where otherwise packets would be left out.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        lossless: bool,
    },
}

/// The answer to a request.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reply<T> {
    /// It was done.
    Ok(T),
    /// It was not, for this reason.
    Error(String),
}

impl Request {
    /// The line that carries the request, without its end.
    pub fn encode(&self) -> serde_json::Result<String> {
        let mut value = serde_json::to_value(self)?;
        value["version"] = VERSION.into();
        Ok(value.to_string())
    }

    /// Reads a line, or says what is wrong with it.
    pub fn decode(line: &[u8]) -> Result<Self, String> {
        let mut object: Map<String, Value> = serde_json::from_slice(line)
            .map_err(|error| format!("a request is one JSON object on one line: {error}"))?;
        match object.remove("version") {
            Some(version) if version == VERSION => {}
            Some(version) => {
                return Err(format!(
                    "this daemon speaks version {VERSION} of the protocol, not {version}; \
                     use a client from the daemon's release"
                ));
            }
            None => return Err(format!("the request lacks \"version\": {VERSION}")),
        }
        serde_json::from_value(object.into()).map_err(|error| {
            error
                .to_string()
                .replace("unknown variant", "unknown command")
        })
    }
}
