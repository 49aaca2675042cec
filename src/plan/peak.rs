//! What known GPUs can do at best.

/// TFLOP/s in fp32 (without TF32, which libtorch leaves off) and in dense bf16, from NVIDIA's
/// datasheets. The first entry whose words are all in the GPU's name applies.
const DATASHEETS: [(&[&str], f64, f64); 10] = [
    (&["B200"], 75.0, 2250.0),
    (&["H200", "NVL"], 60.0, 835.0),
    (&["H200"], 67.0, 989.0),
    (&["H100", "NVL"], 60.0, 835.0),
    (&["H100", "PCIe"], 51.0, 756.0),
    (&["H100"], 67.0, 989.0),
    (&["A100"], 19.5, 312.0),
    (&["A10"], 31.2, 125.0),
    (&["L40S"], 91.6, 362.0),
    (&["L4"], 30.3, 121.0),
];

/// FLOP/s, in fp32 or else in 16 bits.
pub fn datasheet_peak(name: &str, half: bool) -> Option<f64> {
    let has = |word: &&str| name.split([' ', '-']).any(|part| part == *word);
    let (_, fp32, bf16) = DATASHEETS.iter().find(|entry| entry.0.iter().all(has))?;
    // A MIG slice has only a part of its card.
    (!has(&"MIG")).then_some(1e12 * if half { bf16 } else { fp32 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_known_by_whole_words() {
        let bf16 = |name| datasheet_peak(name, true);
        assert_eq!(bf16("NVIDIA H100 80GB HBM3"), Some(989e12));
        assert_eq!(bf16("NVIDIA H100 PCIe"), Some(756e12));
        assert_eq!(datasheet_peak("NVIDIA A100-SXM4-80GB", false), Some(19.5e12));
        assert_eq!(
            [bf16("NVIDIA L40"), bf16("NVIDIA A10G"), bf16("NVIDIA H100 MIG 1g.10gb")],
            [None; 3]
        );
    }
}
