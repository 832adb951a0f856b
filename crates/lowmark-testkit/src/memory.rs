//! A process's resident memory, as Linux reports it, and how much of it a consumer is allowed.

use std::fs;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// The resident memory that a process with one consumer may use. `largest_batch` is the size of the
/// largest record batch in its topics, after decompression.
pub fn allowed_resident_bytes(budget: u64, largest_batch: u64) -> u64 {
    budget + budget / 4 + 48 * MIB + largest_batch
}

/// Tracks the peak of this process's resident memory.
///
/// It leaves out the pages that are mapped from files. They hold the program's code, which is many
/// times larger in a debug build than in a release, and they do not depend on the records.
#[derive(Debug, Default)]
pub struct PeakResidentMemory {
    peak: u64,
    most_file_backed: u64,
}

impl PeakResidentMemory {
    /// Reads the kernel's figures, and returns the peak so far in bytes.
    pub fn sample(&mut self) -> u64 {
        let status = fs::read_to_string("/proc/self/status").expect("this test needs Linux");
        let bytes = |field: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(field)).expect(field);
            line.trim().trim_end_matches(" kB").parse::<u64>().expect(field) * KIB
        };
        self.most_file_backed = self.most_file_backed.max(bytes("RssFile:"));
        // The kernel's high-water mark also has the peaks between two samples, but it includes the
        // file-backed pages.
        let between_samples = bytes("VmHWM:").saturating_sub(self.most_file_backed);
        self.peak = self.peak.max(bytes("RssAnon:") + bytes("RssShmem:")).max(between_samples);
        self.peak
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_is_freed_between_two_samples_counts() {
        let mut memory = PeakResidentMemory::default();
        let before = memory.sample();
        drop(std::hint::black_box(vec![1_u8; 64 << 20]));
        assert!(memory.sample() > before + 48 * MIB);
    }
}
