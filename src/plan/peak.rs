//! The peak FLOP/s of known GPUs.

/// Dense TFLOP/s in fp32, TF32 and 16 bits, from NVIDIA's datasheets. The first entry whose words
/// are all in the GPU's name applies.
const DATASHEETS: [(&[&str], [f64; 3]); 10] = [
    (&["B200"], [75.0, 1125.0, 2250.0]),
    (&["H200", "NVL"], [60.0, 417.0, 835.0]),
    (&["H200"], [67.0, 494.0, 989.0]),
    (&["H100", "NVL"], [60.0, 417.0, 835.0]),
    (&["H100", "PCIe"], [51.0, 378.0, 756.0]),
    (&["H100"], [67.0, 494.0, 989.0]),
    (&["A100"], [19.5, 156.0, 312.0]),
    (&["A10"], [31.2, 62.5, 125.0]),
    (&["L40S"], [91.6, 183.0, 362.0]),
    (&["L4"], [30.3, 60.0, 121.0]),
];

/// FLOP/s in `fp32`, `tf32`, `bf16` or `fp16`.
///
/// A rank that uses several GPUs names them like `2 × NVIDIA L4 + NVIDIA A10`, and has their sum.
pub fn peak_flops(device_name: &str, precision: &str) -> Option<f64> {
    let column = match precision {
        "fp32" => 0,
        "tf32" => 1,
        "bf16" | "fp16" => 2,
        _ => return None,
    };
    let of_model = |term: &str| {
        let (count, name) = term.split_once(" × ").unwrap_or(("1", term));
        Some(1e12 * f64::from(count.parse::<u32>().ok()?) * datasheet(name)?[column])
    };
    device_name.split(" + ").map(of_model).sum()
}

fn datasheet(name: &str) -> Option<[f64; 3]> {
    let has = |word: &&str| name.split([' ', '-']).any(|part| part == *word);
    let (_, peaks) = DATASHEETS.iter().find(|(words, _)| words.iter().all(has))?;
    // A MIG slice has only a part of its card.
    (!has(&"MIG")).then_some(*peaks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_known_by_whole_words() {
        let bf16 = |name| peak_flops(name, "bf16");
        assert_eq!(bf16("NVIDIA H100 80GB HBM3"), Some(989e12));
        assert_eq!(bf16("NVIDIA H100 PCIe"), Some(756e12));
        assert_eq!(
            [bf16("NVIDIA L40"), bf16("NVIDIA A10G"), bf16("NVIDIA H100 MIG 1g.10gb")],
            [None; 3]
        );
    }

    #[test]
    fn each_precision_has_its_peak() {
        let peaks =
            ["fp32", "tf32", "fp16", "fp64"].map(|p| peak_flops("NVIDIA A100-SXM4-80GB", p));
        assert_eq!(peaks, [Some(19.5e12), Some(156e12), Some(312e12), None]);
    }

    #[test]
    fn the_gpus_of_one_rank_add_up_if_all_are_known() {
        assert_eq!(peak_flops("2 × NVIDIA L4 + NVIDIA A10", "bf16"), Some(367e12));
        assert_eq!(peak_flops("NVIDIA L4 + NVIDIA L40", "bf16"), None);
    }
}
