//! The `[fabric.NAME]` sections, which describe InfiniBand subnets.

use serde::Deserialize;
use toml::Spanned;
use vrdma_abi::{MAX_PORTS, PKEY_TABLE_LEN};
use vrdma_control::{MAX_SWITCH_PORTS, SubnetManager};

use super::ConfigError;
use super::schema::{Number, Word};
use super::text::{Place, Text};
use crate::engine::{Member, Partition, SubnetConfig};

const DEFAULT_PARTITION: u16 = 0x7fff;
/// Stands for every guest.
const ALL: &str = "all";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [fabric.NAME] section")]
pub struct Section {
    sm: Option<Word>,
    switch_ports: Option<Number>,
    lmc: Option<Number>,
    partition: Vec<Spanned<PartitionSection>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[fabric.NAME.partition]] section")]
struct PartitionSection {
    pkey: Number,
    #[serde(default)]
    full: Vec<Word>,
    #[serde(default)]
    limited: Vec<Word>,
}

/// What a section, or the top of the file, says about a subnet.
#[derive(Debug, Default)]
pub struct SubnetSettings {
    pub sm: Option<SubnetManager>,
    pub switch_ports: Option<u8>,
    pub lmc: Option<u8>,
    pub partitions: Vec<Partition>,
    /// Every guest that a partition names.
    pub members: Vec<(Place, String)>,
}

impl SubnetSettings {
    pub fn apply(&self, config: &mut SubnetConfig) {
        config.sm = self.sm.unwrap_or(config.sm);
        config.switch_ports = self.switch_ports.unwrap_or(config.switch_ports);
        config.lmc = self.lmc.unwrap_or(config.lmc);
        config.partitions.extend_from_slice(&self.partitions);
    }
}

impl Text {
    pub(super) fn subnet(
        &self,
        sm: Option<&Word>,
        switch_ports: Option<&Number>,
    ) -> Result<SubnetSettings, ConfigError> {
        let ports = |count| self.number("switch_ports", count, 1..=MAX_SWITCH_PORTS);
        Ok(SubnetSettings {
            sm: sm.map(|name| self.parse(name)).transpose()?,
            switch_ports: switch_ports.map(ports).transpose()?,
            ..SubnetSettings::default()
        })
    }

    pub(super) fn fabric(&self, section: &Section) -> Result<SubnetSettings, ConfigError> {
        let mut settings = self.subnet(section.sm.as_ref(), section.switch_ports.as_ref())?;
        if let Some(lmc) = &section.lmc {
            settings.lmc = Some(self.number("lmc", lmc, 0..=SubnetConfig::MAX_LMC)?);
        }
        // The default partition always has its entry.
        if let Some(excess) = section.partition.get(PKEY_TABLE_LEN - 1) {
            let most = PKEY_TABLE_LEN - 1;
            return Err(self.refuse(excess, format!("a fabric has at most {most} partitions")));
        }
        for section in section.partition.iter().map(Spanned::get_ref) {
            // People write it with the top bit as often as without.
            let pkey = self.number("pkey", &section.pkey, 1..=u16::MAX)? & DEFAULT_PARTITION;
            if pkey == 0 || settings.partitions.iter().any(|other| other.pkey == pkey) {
                let why = if pkey == 0 {
                    "which is invalid"
                } else {
                    "which has a section already"
                };
                let message = format!("`pkey` names partition {pkey:#x}, {why}");
                return Err(self.refuse(&section.pkey, message));
            }
            let mut members = |words: &[Word]| {
                let members = words
                    .iter()
                    .map(|word| self.member(word, &mut settings.members));
                members.collect::<Result<_, _>>()
            };
            let (full, limited) = (members(&section.full)?, members(&section.limited)?);
            settings.partitions.push(Partition {
                pkey,
                full,
                limited,
            });
        }
        Ok(settings)
    }

    /// `GUEST` or `GUEST:PORT`.
    fn member(&self, word: &Word, named: &mut Vec<(Place, String)>) -> Result<Member, ConfigError> {
        let text = self.name("a member", word)?;
        let (guest, port) = text
            .rsplit_once(':')
            .map_or((text, None), |(g, p)| (g, Some(p)));
        let port = port.map(|port| {
            let number = port
                .parse()
                .ok()
                .filter(|number| (1..=MAX_PORTS).contains(number));
            let expected =
                format!("expected GUEST or GUEST:PORT, with a port from 1 to {MAX_PORTS}");
            number.ok_or_else(|| self.refuse(word, format!("a member is `{text}`, {expected}")))
        });
        let guest = (guest != ALL).then(|| guest.to_owned());
        named.extend(
            guest
                .clone()
                .map(|name| (self.place(word.span().start), name)),
        );
        Ok(Member {
            guest,
            port: port.transpose()?,
        })
    }
}
