//! Small WRITEs beside a rule or a capture that does not select them.

use vrdma_control::{Fault, Request};

use crate::Result;
use crate::report::{Case, Report, Target};
use crate::rig::Rig;
use crate::stream::{Operation, Stream};

/// Each rule, with what tells the WRITEs from its traffic.
const RULES: [(&str, &str); 3] = [
    ("another operation", "op=read,status=general"),
    ("another size", "size=4K..,status=general"),
    ("another port", "port=2,status=general"),
];

/// The same daemon and QPs serve as the baseline, so that where their memory lies changes nothing.
pub fn run(rig: &Rig, report: &mut Report) -> Result<()> {
    let stream = Stream::small(&rig.guest()?, &rig.guest()?)?;
    let pipelined = || stream.message_rate();
    let singly = || Ok(stream.rate(Operation::Write, 1, 1)? / 1e6);
    let manners: [(&str, &dyn Fn() -> Result<f64>); 2] =
        [("pipelined", &pipelined), ("one by one", &singly)];
    for (manner, rate) in manners {
        let case = |beside| {
            let name = format!("{manner}, beside {beside}");
            Case::new(name, "M/s", "its rate without", Target::AtLeast(0.9))
        };
        for (difference, rule) in RULES {
            report.measure(case(format!("a rule for {difference}")), || {
                rig.control()?
                    .ask::<Fault>(&Request::FaultAdd { rule: rule.into() })?;
                let beside = rate()?;
                rig.control()?
                    .ask::<Vec<Fault>>(&Request::FaultClear { id: None })?;
                Ok((beside, rate()?))
            })?;
        }
        report.measure(case("a capture of READs".into()), || {
            let (capture, stopper) = rig.control()?.capture(vec!["op=read".into()], 0)?;
            let beside = rate()?;
            stopper.stop();
            capture.copy_to(std::io::sink())?;
            Ok((beside, rate()?))
        })?;
    }
    Ok(())
}
