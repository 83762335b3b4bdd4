//! Tests of the real daemon, through the front end that needs no virtual machine.

#![allow(clippy::unwrap_used, reason = "helpers fail their test by panicking")]

mod bad_commands;
mod bad_rings;
mod capture;
mod configuration;
mod control;
mod daemon;
mod goodbye;
mod identity;
mod isolation;
mod labs;
mod life_cycle;
mod log;
mod other_vmms;
mod panics;
mod recording;
mod released;
mod reset;
mod resources;
mod rules;
mod sandbox;
mod startup;
mod traffic;
mod uplinks;
mod virtqueues;
