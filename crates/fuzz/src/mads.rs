//! A hostile guest damages its management datagrams, under either kind of subnet manager.

use vrdma_frontend::abi::{EventKind, QpType};
use vrdma_frontend::{Mad, MadAgent, Result, SubnetConfig, SubnetManager, Testbed};

use crate::input::Input;
use crate::world::GROUP;

const SWITCH: u16 = 1;
const PERMISSIVE: u16 = 0xffff;
const METHODS: [u8; 8] = [0x01, 0x02, 0x02, 0x12, 0x12, 0x15, 0x07, 0x86];
const SMP_ATTRIBUTES: [u16; 12] = [
    0x15, 0x15, 0x02, 0x10, 0x11, 0x12, 0x14, 0x16, 0x17, 0x19, 0x1b, 0x20,
];
const RECORDS: [u16; 14] = [
    0x01, 0x03, 0x11, 0x12, 0x14, 0x15, 0x17, 0x18, 0x20, 0x30, 0x31, 0x33, 0x35, 0xf3,
];

/// No device may fail, and under the built-in manager another guest's port must stay as it is.
pub fn mads(input: &[u8]) {
    run(Input(input)).expect("the device goes on serving");
}

fn run(mut input: Input) -> Result<()> {
    let subnet = SubnetConfig {
        sm: *input.pick(&[SubnetManager::Builtin, SubnetManager::External]),
        lmc: *input.pick(&[0, 2]),
        ..SubnetConfig::default()
    };
    let bed = Testbed::default();
    let (bystander, guest) = (
        bed.infiniband_guest(1, &subnet)?,
        bed.infiniband_guest(2, &subnet)?,
    );
    let (context, port) = (guest.open_privileged()?, guest.port(1)?);
    let smi = MadAgent::new(&context, QpType::Smi, 1)?;
    let gsi = MadAgent::new(&context, QpType::Gsi, 1)?;
    let (own, other) = (port.infiniband()?, bystander.port(1)?.infiniband()?);
    let lids = [SWITCH, SWITCH, own.lid, other.lid, 0xc000, PERMISSIVE];
    let mut last = Mad::query(0x12, 0x11, 0, &[]);

    while !input.is_empty() {
        let (method, mut dlid) = (*input.pick(&METHODS), *input.pick(&lids));
        let modifier = *input.pick(&[0, 1, 2, 64, 1 << 16, 1 << 28, u32::MAX]);
        let kind = input.below(12);
        let mut mad = match kind {
            0..=4 => Mad::new(Mad::SUBNET, method, *input.pick(&SMP_ATTRIBUTES), modifier)
                .with(Mad::SMP_DATA + input.below(48), input.bytes(16)),
            5 => Mad::new(
                Mad::PERFORMANCE,
                method,
                *input.pick(&[0x01, 0x12, 0x1d]),
                0,
            ),
            6 => Mad::query(method, 0x38, 0x1_70c7, &[GROUP, own.gids[0]].concat())
                .with(Mad::SA_DATA + 40, &[0xff, 0xff])
                .with(Mad::SA_DATA + 48, &[0x21]),
            7 => Mad::query(
                method,
                0x35,
                0x0c,
                &[&[0; 8], &other.gids[0][..], &own.gids[0]].concat(),
            ),
            8 => last.acknowledging(input.value::<u8>().into(), input.value()),
            9 => {
                bed.advance(input.duration());
                port.set_capabilities(input.value())?;
                continue;
            }
            _ => {
                let components = input.value::<u64>() & *input.pick(&[0, 7, u64::MAX]);
                last = Mad::query(method, *input.pick(&RECORDS), components, &[]);
                last
            }
        };
        if kind < 3 {
            let path: [u8; 3] = [1, *input.pick(&[1, 2, 3, 0, 255]), input.value()];
            (mad, dlid) = (mad.directed(&path[..=input.below(3)]), PERMISSIVE);
        } else if kind > 5 {
            dlid = SWITCH;
        }
        let end = *input.pick(&[0, 24, 128, 256]);
        if end > 0 {
            input.damage(&mut mad.0[..end], &[0, u64::MAX]);
        }
        let agent = if kind < 5 { &smi } else { &gsi };
        // A send may fail, and stop its QP.
        match input.below(8) {
            0 => drop(port.process_mad(mad.0)),
            1 => drop(agent.ask(dlid, &mad.0[..input.below(256)])),
            _ => drop(agent.ask(dlid, &mad.0)),
        }
    }

    bed.settle();
    if subnet.sm == SubnetManager::Builtin {
        assert_eq!(
            bystander.port(1)?.infiniband()?,
            other,
            "another guest's port has changed"
        );
    }
    for guest in [guest, bystander] {
        // The engine turns a panic into a failed device.
        let failed = EventKind::DeviceFatal as u16;
        assert!(
            guest.events()?.iter().all(|event| event.kind != failed),
            "a device failed"
        );
        guest.ping()?;
    }
    Ok(())
}
