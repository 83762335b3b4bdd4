//! A capture as pcapng: an interface for each link layer, the packets, and at the end statistics.

use std::borrow::Cow;
use std::time::Duration;
use std::{fmt, io, mem};

use pcap_file::DataLink;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::interface_statistics::{
    InterfaceStatisticsBlock, InterfaceStatisticsOption,
};
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use pcap_file::pcapng::{Block, PcapNgBlock, PcapNgParseError, PcapNgParser, PcapNgWriter};

use crate::LinkLayer;

/// The comment in the statistics of a capture that the daemon gave up on.
const CUT_SHORT: &str = "incomplete: the writer was stuck";
/// More than any block that a daemon sends.
const MAX_BLOCK: usize = 1 << 20;
const ERF_HEADER_BYTES: u16 = 16;

/// Makes a capture's blocks in memory.
pub struct Encoder {
    writer: PcapNgWriter<Vec<u8>>,
    snap_length: u32,
    has_infiniband: bool,
}

impl Encoder {
    /// Starts a capture that keeps the first `snap_length` bytes of each frame.
    pub fn new(snap_length: u32) -> Self {
        let writer = PcapNgWriter::new(Vec::new()).expect("memory takes a section header");
        let mut encoder = Self {
            writer,
            snap_length,
            has_infiniband: false,
        };
        encoder.add_interface(DataLink::ETHERNET, 0);
        encoder
    }

    fn add_interface(&mut self, linktype: DataLink, header_bytes: u32) {
        let resolution = InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO);
        self.add(InterfaceDescriptionBlock {
            linktype,
            snaplen: self.snap_length.saturating_add(header_bytes),
            options: vec![resolution],
        });
    }

    /// Adds a frame. InfiniBand's interface comes with its first packet, since tcpdump reads no file
    /// that has two kinds.
    pub fn packet(&mut self, timestamp: Duration, link_layer: LinkLayer, frame: &[u8]) {
        let is_infiniband = link_layer == LinkLayer::Infiniband;
        if is_infiniband && !mem::replace(&mut self.has_infiniband, true) {
            self.add_interface(DataLink::ERF, ERF_HEADER_BYTES.into());
        }
        let kept = &frame[..frame.len().min(self.snap_length as usize)];
        let data: Cow<'_, [u8]> = match link_layer {
            LinkLayer::Infiniband => erf_record(timestamp, kept, frame.len()).into(),
            LinkLayer::Ethernet => kept.into(),
        };
        self.add(EnhancedPacketBlock {
            interface_id: is_infiniband.into(),
            timestamp,
            original_len: u32::try_from(frame.len() - kept.len() + data.len()).unwrap_or(u32::MAX),
            data,
            ..Default::default()
        });
    }

    /// Adds the last block. `cut_short` says that the capture ends before its client asked.
    pub fn finish(&mut self, timestamp: Duration, lost: u64, cut_short: bool) {
        let mut options = vec![InterfaceStatisticsOption::IsbIfDrop(lost)];
        options.extend(cut_short.then(cut_short_comment));
        self.add(InterfaceStatisticsBlock {
            interface_id: 0,
            timestamp,
            options,
        });
    }

    /// How many bytes wait to be taken.
    pub fn pending(&self) -> usize {
        self.writer.get_ref().len()
    }

    /// Replaces `blocks` with those that were added since the last call.
    pub fn take(&mut self, blocks: &mut Vec<u8>) {
        blocks.clear();
        mem::swap(blocks, self.writer.get_mut());
    }

    fn add<'a>(&mut self, block: impl PcapNgBlock<'a>) {
        let written = self.writer.write_pcapng_block(block);
        written.expect("the block is valid, and memory takes it");
    }
}

/// Wireshark reads InfiniBand only in the Extensible Record Format, which `ibdump` writes too.
fn erf_record(timestamp: Duration, kept: &[u8], wire_len: usize) -> Vec<u8> {
    const INFINIBAND_OF_VARYING_LENGTH: [u8; 2] = [21, 0x04];
    let fraction = (u64::from(timestamp.subsec_nanos()) << 32) / 1_000_000_000;
    let length = |len: usize| u16::try_from(len).unwrap_or(u16::MAX).to_be_bytes();
    [
        &(timestamp.as_secs() << 32 | fraction).to_le_bytes()[..],
        &INFINIBAND_OF_VARYING_LENGTH,
        &length(usize::from(ERF_HEADER_BYTES) + kept.len()),
        &[0, 0],
        &length(wire_len),
        kept,
    ]
    .concat()
}

fn cut_short_comment() -> InterfaceStatisticsOption<'static> {
    InterfaceStatisticsOption::Common(CommonOption::Comment(CUT_SHORT.into()))
}

/// What a capture held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// The packets that were read.
    pub packets: u64,
    /// The packets that found no room; unknown if the daemon ended first.
    pub lost: Option<u64>,
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} packets captured, ", self.packets)?;
        match self.lost {
            Some(0) => write!(f, "0 lost"),
            Some(lost) => write!(f, "{lost} lost; a capture to a file loses none"),
            None => write!(f, "and then the daemon ended"),
        }
    }
}

/// Follows a capture as it arrives.
#[derive(Default)]
pub(crate) struct Counter {
    parser: Option<PcapNgParser>,
    pub totals: Totals,
    pub cut_short: bool,
}

impl Counter {
    /// Counts the whole blocks at the start of `bytes`, and returns their length.
    pub fn count(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut rest = bytes;
        loop {
            match self.count_block(rest) {
                Ok(after) => rest = after,
                Err(PcapNgParseError::IncompleteBuffer(..)) if rest.len() < MAX_BLOCK => {
                    return Ok(bytes.len() - rest.len());
                }
                Err(_) => return Err(io::Error::other("it sent something other than pcapng")),
            }
        }
    }

    fn count_block<'a>(&mut self, bytes: &'a [u8]) -> Result<&'a [u8], PcapNgParseError> {
        let Some(parser) = &mut self.parser else {
            let (rest, parser) = PcapNgParser::new(bytes)?;
            self.parser = Some(parser);
            return Ok(rest);
        };
        let (rest, block) = parser.next_block(bytes)?;
        match block {
            Block::EnhancedPacket(_) => self.totals.packets += 1,
            Block::InterfaceStatistics(InterfaceStatisticsBlock { options, .. }) => {
                self.cut_short = options.contains(&cut_short_comment());
                self.totals.lost = options.iter().find_map(|option| match option {
                    InterfaceStatisticsOption::IsbIfDrop(lost) => Some(*lost),
                    _ => None,
                });
            }
            _ => {}
        }
        Ok(rest)
    }
}
