//! The syntax of `--uplink`.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::words::{SyntaxError, Words, refuse};

/// The UDP port that VXLAN has unless an address says otherwise.
pub const VXLAN_PORT: u16 = 4789;
const MAX_PEERS: usize = 64;
const MAX_VNI: u32 = (1 << 24) - 1;
const FORMS: &str = "stream:PATH, vxlan:LOCAL,PEER[,PEER...] or tap:NAME";

/// What carries an uplink's frames.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UplinkKind {
    /// A Unix socket that QEMU's `-netdev stream` connects to.
    Stream(PathBuf),
    /// UDP datagrams to and from other hosts.
    Vxlan {
        /// The host and the port to listen on.
        local: (String, u16),
        /// Those of the others.
        peers: Vec<(String, u16)>,
        /// The segment.
        vni: u32,
    },
    /// A TAP interface that exists.
    Tap(String),
}

/// A checked `--uplink`, such as `vxlan:192.0.2.1,192.0.2.2,vni=7`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct UplinkSpec {
    /// What carries its frames.
    pub kind: UplinkKind,
    /// The fabric that it belongs to, unless that is the default one.
    pub fabric: Option<String>,
}

impl UplinkSpec {
    /// Has a relative path start at `folder`.
    pub fn in_folder(mut self, folder: &Path) -> Self {
        if let UplinkKind::Stream(path) = &mut self.kind {
            *path = folder.join(&*path);
        }
        self
    }
}

/// An address or a host's name, with or without a port. An IPv6 address needs brackets for a port.
fn host_and_port(text: &str) -> Result<(String, u16), SyntaxError> {
    let bare = text.trim_start_matches('[').trim_end_matches(']');
    let parsed = match (text.parse::<SocketAddr>(), bare.parse::<IpAddr>()) {
        (Ok(SocketAddr::V6(address)), _) if address.scope_id() != 0 => None,
        (Ok(address), _) => Some((address.ip().to_string(), address.port())),
        (_, Ok(address)) => Some((address.to_string(), VXLAN_PORT)),
        _ => match text.split_once(':') {
            Some((host, port)) => port.parse().ok().map(|port| (host.into(), port)),
            None => Some((text.into(), VXLAN_PORT)),
        }
        // The resolver would take `192.168.1` for 192.168.0.1.
        .filter(|(name, _): &(String, u16)| name.contains(char::is_alphabetic)),
    };
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-_:".contains(c);
    match parsed {
        Some((host, port @ 1..)) if !host.is_empty() && host.chars().all(is_plain) => {
            Ok((host, port))
        }
        _ => refuse(format!(
            "`{text}` is no address; give one such as 192.0.2.1, 192.0.2.1:4789, [2001:db8::1]:4789 \
             or a host's name, and none that is link-local"
        )),
    }
}

fn vxlan(addresses: &str, options: Option<&Words>) -> Result<UplinkKind, SyntaxError> {
    let addresses = addresses.split(',').map(|text| host_and_port(text.trim()));
    let mut peers = addresses.collect::<Result<Vec<_>, _>>()?;
    if !(2..=MAX_PEERS + 1).contains(&peers.len()) {
        return refuse(format!(
            "`vxlan` takes this host's address and then those of 1 to {MAX_PEERS} peers, \
             as in vxlan:192.0.2.1,192.0.2.2"
        ));
    }
    let vni = options.map(|words| words.number("vni", 0..=MAX_VNI));
    Ok(UplinkKind::Vxlan {
        local: peers.remove(0),
        peers,
        vni: vni.transpose()?.flatten().unwrap_or(1),
    })
}

impl FromStr for UplinkSpec {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let (kind, rest) = text.trim().split_once(':').unwrap_or((text, ""));
        let kind = kind.trim().to_ascii_lowercase();
        // A path may have commas, so only a key that is known ends it.
        let starts_options = |&(index, _): &(usize, &str)| {
            let key = rest[index + 1..].split_once('=').map(|pair| pair.0.trim());
            key.is_some_and(|key| key == "fabric" || (kind != "stream" && !key.contains(',')))
        };
        let end = rest.match_indices(',').find(starts_options);
        let (target, options) = rest.split_at(end.map_or(rest.len(), |end| end.0));
        let keys: &[&str] = if kind == "vxlan" {
            &["vni", "fabric"]
        } else {
            &["fabric"]
        };
        let options = options.get(1..).map(|text| Words::split(text, keys));
        let (target, options) = (target.trim(), options.transpose()?);
        let kind = match kind.as_str() {
            _ if target.is_empty() || text.contains(char::is_control) => None,
            "stream" => Some(UplinkKind::Stream(target.into())),
            "vxlan" => Some(vxlan(target, options.as_ref())?),
            "tap" => Some(UplinkKind::Tap(target.into())),
            _ => None,
        };
        let Some(kind) = kind else {
            return refuse(format!("the uplink is `{text}`, expected {FORMS}"));
        };
        let name = |value: &str| (!value.is_empty()).then(|| value.to_owned());
        let fabric = options.map(|words| words.parse("fabric", "a fabric's name", name));
        Ok(Self {
            kind,
            fabric: fabric.transpose()?.flatten(),
        })
    }
}

impl fmt::Display for UplinkSpec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let address = |(host, port): &(String, u16)| match (*port, host.contains(':')) {
            (VXLAN_PORT, _) => host.clone(),
            (_, true) => format!("[{host}]:{port}"),
            (_, false) => format!("{host}:{port}"),
        };
        match &self.kind {
            UplinkKind::Stream(path) => write!(f, "stream:{}", path.display())?,
            UplinkKind::Tap(name) => write!(f, "tap:{name}")?,
            UplinkKind::Vxlan { local, peers, vni } => {
                write!(f, "vxlan:{}", address(local))?;
                (peers.iter()).try_for_each(|peer| write!(f, ",{}", address(peer)))?;
                if *vni != 1 {
                    write!(f, ",vni={vni}")?;
                }
            }
        }
        (self.fabric.iter()).try_for_each(|fabric| write!(f, ",fabric={fabric}"))
    }
}

impl TryFrom<String> for UplinkSpec {
    type Error = SyntaxError;

    fn try_from(text: String) -> Result<Self, SyntaxError> {
        text.parse()
    }
}

impl From<UplinkSpec> for String {
    fn from(spec: UplinkSpec) -> Self {
        spec.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_typing_an_uplink_gives_one_form_that_reads_back() {
        for (typed, form) in [
            (
                " VXLAN: 192.0.2.1:4789 , b.example:5 ",
                "vxlan:192.0.2.1,b.example:5",
            ),
            (
                "vxlan:[::1],[::2]:9,::3, vni=0x10",
                "vxlan:::1,[::2]:9,::3,vni=16",
            ),
            ("vxlan:a,b,fabric=x,vni=1", "vxlan:a,b,fabric=x"),
            (
                "stream:/a,b=c/d:e.sock,fabric=x",
                "stream:/a,b=c/d:e.sock,fabric=x",
            ),
            ("tap:tap0", "tap:tap0"),
        ] {
            let spec: UplinkSpec = typed.parse().unwrap();
            assert_eq!(spec.to_string(), form);
            assert_eq!(form.parse(), Ok(spec));
        }
    }

    #[test]
    fn a_wrong_uplink_is_refused_with_the_cause() {
        let crowd = format!("vxlan:a{}", ",b".repeat(65));
        for (typed, cause) in [
            ("udp:a,b", "expected stream:PATH"),
            ("tap", "expected stream:PATH"),
            ("stream:", "expected stream:PATH"),
            ("vxlan:192.0.2.1", "1 to 64 peers"),
            (&crowd, "1 to 64 peers"),
            ("vxlan:192.0.2.1/24,b", "`192.0.2.1/24` is no address"),
            ("vxlan:a,b:70000", "`b:70000` is no address"),
            ("vxlan:a,b,", "`` is no address"),
            ("vxlan:a,b,vni=16777216", "from 0 to 16777215"),
            ("tap:t,vni=2", "unknown key `vni`"),
        ] {
            let error = typed.parse::<UplinkSpec>().unwrap_err().to_string();
            assert!(error.contains(cause), "{typed}: {error}");
        }
    }
}
