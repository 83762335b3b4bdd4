//! The keys of the configuration file, and the values that each may have.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::{Spanned, Value};
use vrdma_abi::{MAX_PORTS, PROTOCOL_ROCE_V1, PROTOCOL_ROCE_V2};
use vrdma_control::{LinkLayer, MAX_RULES, Rule, UplinkSpec};

use super::device::{CAPABILITIES, LIMITS, PortSpec, Settings};
use super::text::Text;
use super::{Config, ConfigError, MAX_WORKERS, fabric};

/// The version of the file format that this program reads.
const FORMAT: u8 = 1;
const PROTOCOLS: &[(&str, u8)] = &[("v1", PROTOCOL_ROCE_V1), ("v2", PROTOCOL_ROCE_V2)];

/// Any value, so that one of the wrong type gets the same helpful error as one out of range.
pub type Number = Spanned<Value>;
pub type Word = Spanned<String>;

#[derive(Deserialize)]
struct Preamble {
    format: Option<Number>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    #[serde(rename = "format")]
    _format: Option<Number>,
    sockets: Vec<Word>,
    socket_group: Option<Word>,
    control: Option<Word>,
    workers: Option<Number>,
    faults: Vec<Word>,
    chaos: Option<Number>,
    uplinks: Vec<Word>,
    wire: bool,
    sanitize: bool,
    sanitize_also: Vec<Word>,
    suppress: Vec<Word>,
    ports: Option<Number>,
    port: Vec<Spanned<Port>>,
    limits: BTreeMap<Word, Number>,
    disable: Vec<Word>,
    profile: Option<Word>,
    link_layer: Option<Word>,
    sm: Option<Word>,
    switch_ports: Option<Number>,
    fabric: BTreeMap<Word, fabric::Section>,
    guest: BTreeMap<Word, Device>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [guest.NAME] section")]
struct Device {
    ports: Option<Number>,
    port: Vec<Spanned<Port>>,
    limits: BTreeMap<Word, Number>,
    disable: Vec<Word>,
    profile: Option<Word>,
    link_layer: Option<Word>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[port]] section")]
struct Port {
    fabric: Option<Word>,
    roce: Option<Spanned<Vec<Word>>>,
    link_layer: Option<Word>,
}

pub fn parse(text: &Text) -> Result<Config, ConfigError> {
    // A newer file has keys that are unknown here, and its version is the better explanation.
    if let Some(format) = text.deserialize::<Preamble>()?.format
        && format.get_ref().as_integer() != Some(FORMAT.into())
    {
        let cure = match format.get_ref().as_integer() {
            Some(_) => "a newer format needs a newer vrdma",
            None => "write a whole number, without quotes",
        };
        let found = format.get_ref();
        let message = format!("this vrdma reads `format = {FORMAT}`, not {found}; {cure}");
        return Err(text.refuse(&format, message));
    }
    let file: File = text.deserialize()?;
    let mut config = Config {
        everyone: text.settings(Device {
            ports: file.ports,
            port: file.port,
            limits: file.limits,
            disable: file.disable,
            profile: file.profile,
            link_layer: file.link_layer,
        })?,
        subnets: text.subnet(file.sm.as_ref(), file.switch_ports.as_ref())?,
        wire: file.wire,
        sanitize: file.sanitize,
        ..Config::default()
    };
    for socket in &file.sockets {
        config.sockets.push(text.path("sockets", socket)?);
    }
    if let Some(group) = &file.socket_group {
        config.socket_group = Some(text.name("socket_group", group)?.into());
    }
    if let Some(control) = &file.control {
        config.control = Some(text.path("control", control)?);
    }
    if let Some(workers) = &file.workers {
        config.workers = Some(text.number("workers", workers, 1..=MAX_WORKERS)?);
    }
    if let Some(word) = file.faults.get(MAX_RULES) {
        let message =
            format!("`faults` has more than {MAX_RULES} rules; remove some from the list");
        return Err(text.refuse(word, message));
    }
    for word in &file.faults {
        let place = text.place(word.span().start);
        let rule = word.get_ref().parse::<Rule>();
        let rule = rule.map_err(|error| place.refuse(error.to_string()))?;
        config.faults.push((place, rule));
    }
    for word in &file.uplinks {
        let uplink: UplinkSpec = text.parse(word)?;
        config.uplinks.push(uplink.in_folder(text.folder()));
    }
    for word in &file.sanitize_also {
        config.findings.also.push(text.parse(word)?);
    }
    for word in &file.suppress {
        config.findings.suppress.push(text.parse(word)?);
    }
    if let Some(seed) = &file.chaos {
        config.chaos = Some(text.number("chaos", seed, 0..=i64::MAX.cast_unsigned())?);
    }
    for (name, section) in file.fabric {
        let section = (text.place(name.span().start), text.fabric(&section)?);
        config.fabrics.insert(name.into_inner(), section);
    }
    for (name, device) in file.guest {
        let section = (text.place(name.span().start), text.settings(device)?);
        config.guests.insert(name.into_inner(), section);
    }
    Ok(config)
}

pub fn choices(names: impl IntoIterator<Item = impl Display>) -> String {
    let quoted: Vec<_> = names.into_iter().map(|name| format!("`{name}`")).collect();
    quoted.join(", ")
}

impl Text {
    fn deserialize<T: DeserializeOwned>(&self) -> Result<T, ConfigError> {
        toml::from_str(&self.contents).map_err(|error| {
            let message = (error.message())
                .replace("unknown field", "unknown key")
                .replace("expected a sequence", "expected a [list], or [[sections]]")
                .replace("expected a map", "expected a [section]");
            let offset = error.span().map_or(0, |span| span.start);
            let message = match self.odd_space_in_line(offset) {
                Some(space) => format!(
                    "{message}; the line has the invisible character U+{:04X}, use a plain space",
                    u32::from(space)
                ),
                None => message,
            };
            self.place(offset).refuse(message)
        })
    }

    fn settings(&self, device: Device) -> Result<Settings, ConfigError> {
        let mut settings = Settings::default();
        for (index, port) in device.port.iter().enumerate() {
            if index == usize::from(MAX_PORTS) {
                return Err(self.refuse(port, format!("a device has at most {MAX_PORTS} ports")));
            }
            let place = self.place(port.span().start);
            settings.ports.push((place, self.port(port.get_ref())?));
        }
        if let Some(count) = &device.ports {
            settings.set_port_count(self.number("ports", count, 1..=MAX_PORTS)?)?;
        }
        let limits: Vec<_> = LIMITS.iter().map(|limit| (limit.name, limit)).collect();
        for (name, value) in &device.limits {
            let limit = self.choose("limit", name, &limits)?;
            let value = self.number(limit.name, value, limit.least..=limit.most)?;
            settings.limits.push((limit, value));
        }
        for name in &device.disable {
            settings.disabled |= self.choose("capability", name, CAPABILITIES)?;
        }
        settings.profile = (device.profile.map(|name| self.parse(&name))).transpose()?;
        let link_layer = device.link_layer.map(|name| self.parse::<LinkLayer>(&name));
        settings.link_layers.extend(link_layer.transpose()?);
        Ok(settings)
    }

    pub(super) fn parse<T: FromStr<Err: Display>>(&self, name: &Word) -> Result<T, ConfigError> {
        let parsed = name.get_ref().parse::<T>();
        parsed.map_err(|error| self.refuse(name, error.to_string()))
    }

    fn port(&self, port: &Port) -> Result<PortSpec, ConfigError> {
        let mut spec = PortSpec::default();
        if let Some(fabric) = &port.fabric {
            spec.fabric = self.name("fabric", fabric)?.into();
        }
        spec.link_layer = (port.link_layer.as_ref().map(|name| self.parse(name))).transpose()?;
        if let Some(versions) = &port.roce {
            if spec.is_infiniband() {
                return Err(self.refuse(versions, "an InfiniBand port has no `roce`; leave it out"));
            }
            spec.protocols = 0;
            for version in versions.get_ref() {
                spec.protocols |= self.choose("RoCE version", version, PROTOCOLS)?;
            }
            if spec.protocols == 0 {
                return Err(self.refuse(versions, "`roce` is empty, expected `v1`, `v2` or both"));
            }
        }
        Ok(spec)
    }

    pub(super) fn number<T>(
        &self,
        key: &str,
        value: &Number,
        range: RangeInclusive<T>,
    ) -> Result<T, ConfigError>
    where
        T: TryFrom<i64> + PartialOrd + Display,
    {
        (value.get_ref().as_integer())
            .and_then(|number| T::try_from(number).ok())
            .filter(|number| range.contains(number))
            .ok_or_else(|| {
                let (found, least, most) = (value.get_ref(), range.start(), range.end());
                let expected = format!("expected a whole number from {least} to {most}");
                self.refuse(value, format!("`{key}` is {found}, {expected}"))
            })
    }

    fn choose<T: Copy>(
        &self,
        kind: &str,
        word: &Word,
        from: &[(&str, T)],
    ) -> Result<T, ConfigError> {
        match from.iter().find(|(name, _)| name == word.get_ref()) {
            Some(&(_, value)) => Ok(value),
            None => {
                let names = choices(from.iter().map(|(name, _)| name));
                let message = format!("unknown {kind} `{word}`, expected one of {names}");
                Err(self.refuse(word, message))
            }
        }
    }

    /// Space around a name can't be seen, and would silently make it another name.
    pub(super) fn name<'a>(&self, key: &str, word: &'a Word) -> Result<&'a str, ConfigError> {
        let name = word.get_ref();
        if name.is_empty() || name.trim() != name || name.contains(char::is_control) {
            let expected = "expected a name that is not empty, with no space around it";
            return Err(self.refuse(word, format!("`{key}` has {name:?}, {expected}")));
        }
        Ok(name)
    }

    fn path(&self, key: &str, word: &Word) -> Result<PathBuf, ConfigError> {
        Ok(self.folder().join(self.name(key, word)?))
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    pub(super) fn refuse<T>(&self, value: &Spanned<T>, message: impl AsRef<str>) -> ConfigError {
        self.place(value.span().start).refuse(message)
    }
}
