//! What the sanitizer looks for, and what it keeps quiet about.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use vrdma_abi::MisuseKind;

use crate::choices::choose;
use crate::words::{SyntaxError, Words, list, refuse};

/// Correct programs do these too.
const ON_REQUEST: [MisuseKind; 2] = [MisuseKind::Leak, MisuseKind::OverlappingWrites];
/// Linux keeps so many bytes of a program's name.
const NAME_BYTES: usize = 15;

/// How the sanitizer is set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sanitize {
    /// What it looks for besides the usual.
    pub also: Vec<OptionalKind>,
    /// What it does not report.
    pub suppress: Vec<Suppression>,
}

impl Sanitize {
    /// Whether it looks for this kind at all.
    pub fn looks_for(&self, kind: MisuseKind) -> bool {
        !ON_REQUEST.contains(&kind) || self.also.contains(&OptionalKind(kind))
    }

    /// Whether it reports this kind of a program with this name, or of the kernel.
    pub fn reports(&self, kind: MisuseKind, program: Option<&[u8]>) -> bool {
        self.looks_for(kind) && !self.suppress.iter().any(|one| one.covers(kind, program))
    }
}

/// A kind that is looked for only on request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct OptionalKind(MisuseKind);

impl FromStr for OptionalKind {
    type Err = SyntaxError;

    fn from_str(name: &str) -> Result<Self, SyntaxError> {
        match kind(name) {
            Ok(kind) if ON_REQUEST.contains(&kind) => Ok(Self(kind)),
            _ => refuse(format!(
                "`{name}` is no kind that needs asking for, expected one of {}",
                list(ON_REQUEST)
            )),
        }
    }
}

impl fmt::Display for OptionalKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn kind(name: &str) -> Result<MisuseKind, SyntaxError> {
    choose("kind of finding", &name.replace('_', "-"))
}

/// A checked `--suppress`, such as `kind=stale-region,program=my-test`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Suppression {
    kind: Option<MisuseKind>,
    program: Option<String>,
}

impl Suppression {
    fn covers(&self, kind: MisuseKind, program: Option<&[u8]>) -> bool {
        let is_program = |name: &String| {
            let file = name.rsplit('/').next().unwrap_or(name).as_bytes();
            program == Some(&file[..file.len().min(NAME_BYTES)])
        };
        self.kind.is_none_or(|own| own == kind) && self.program.as_ref().is_none_or(is_program)
    }
}

impl FromStr for Suppression {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        if !text.contains('=') {
            let (kind, program) = (Some(kind(text)?), None);
            return Ok(Self { kind, program });
        }
        let words = Words::split(text, &["kind", "program"])?;
        match words.get("program") {
            Some(name) if name.is_empty() || name.ends_with('/') => {
                refuse("`program` needs a program's name, as `ps` shows it")
            }
            program => Ok(Self {
                kind: words.get("kind").map(kind).transpose()?,
                program: program.map(String::from),
            }),
        }
    }
}

impl fmt::Display for Suppression {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind = self.kind.map(|kind| format!("kind={kind}"));
        let program = self.program.iter().map(|name| format!("program={name}"));
        f.write_str(&Vec::from_iter(kind.into_iter().chain(program)).join(","))
    }
}

macro_rules! as_text {
    ($($type:ty)*) => {$(
        impl TryFrom<String> for $type {
            type Error = SyntaxError;

            fn try_from(text: String) -> Result<Self, SyntaxError> {
                text.parse()
            }
        }

        impl From<$type> for String {
            fn from(value: $type) -> Self {
                value.to_string()
            }
        }
    )*};
}

as_text!(OptionalKind Suppression);
