//! Safetensors files, read by ranges and written as a stream, so no file is ever held in memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crc32c::Crc32cWriter;
use safetensors::Dtype;
use serde_json::{Map, json};
use tch::{Device, Kind, Tensor};

use crate::config::ExportDtype;
use crate::engine::data::read_safetensors_header;
use crate::error::{Failure, bad_input};

/// How many elements are read or written at a time.
const CHUNK: u64 = 1 << 20;

pub fn chunks(elements: u64) -> impl Iterator<Item = Range<u64>> {
    (0..elements).step_by(CHUNK as usize).map(move |start| start..elements.min(start + CHUNK))
}

pub fn elements(shape: &[i64]) -> u64 {
    shape.iter().fold(1, |all, &size| all.saturating_mul(size as u64))
}

pub struct Stored {
    pub path: PathBuf,
    pub shape: Vec<i64>,
    dtype: Dtype,
    offset: u64,
}

/// The tensors of some files, by name.
pub fn index(paths: &[PathBuf]) -> Result<BTreeMap<String, Stored>, Failure> {
    let mut tensors = BTreeMap::new();
    for path in paths {
        let (header, start) = read_safetensors_header(path)?;
        for (name, info) in header.tensors() {
            let shape = info.shape.iter().map(|&size| size as i64).collect();
            let offset = start + info.data_offsets.0 as u64;
            tensors.insert(name, Stored { path: path.clone(), shape, dtype: info.dtype, offset });
        }
    }
    Ok(tensors)
}

pub fn damaged(path: &Path, error: io::Error) -> Failure {
    bad_input(path, format!("cannot be read: {error}; fetch or copy it again"))
}

impl Stored {
    pub fn elements(&self) -> u64 {
        elements(&self.shape)
    }

    pub fn kind(&self) -> Result<Kind, Failure> {
        Ok(match self.dtype {
            Dtype::F64 => Kind::Double,
            Dtype::F32 => Kind::Float,
            Dtype::F16 => Kind::Half,
            Dtype::BF16 => Kind::BFloat16,
            Dtype::F8_E4M3 => Kind::Float8e4m3fn,
            Dtype::F8_E5M2 => Kind::Float8e5m2,
            other => {
                let problem = format!("holds {other:?} weights; use a model that is not quantised");
                return Err(bad_input(&self.path, problem));
            }
        })
    }

    /// A range of the elements, in fp32.
    pub fn values(&self, range: Range<u64>) -> Result<Tensor, Failure> {
        let values = Tensor::empty([(range.end - range.start) as i64], (Kind::Float, Device::Cpu));
        self.read(range, &values).map(|()| values)
    }

    /// Fills a flat tensor with a range of the elements.
    pub fn read(&self, range: Range<u64>, into: &Tensor) -> Result<(), Failure> {
        let kind = self.kind()?;
        let size = kind.elt_size_in_bytes() as u64;
        let file = File::open(&self.path).map_err(|error| damaged(&self.path, error))?;
        let mut bytes = Vec::new();
        for start in range.clone().step_by(CHUNK as usize) {
            let count = CHUNK.min(range.end - start);
            bytes.resize((count * size) as usize, 0);
            file.read_exact_at(&mut bytes, self.offset + start * size)
                .map_err(|error| damaged(&self.path, error))?;
            let values = Tensor::from_data_size(&bytes, &[count as i64], kind);
            into.narrow(0, (start - range.start) as i64, count as i64).copy_(&values);
        }
        Ok(())
    }
}

/// The CRC-32C of a whole file.
pub fn checksum(path: &Path) -> io::Result<u32> {
    let mut sum = Crc32cWriter::new(io::sink());
    io::copy(&mut BufReader::with_capacity(1 << 20, File::open(path)?), &mut sum)?;
    Ok(sum.crc32c())
}

/// The type in which a file holds its values: in libtorch, in safetensors and in config.json.
pub fn spellings(dtype: ExportDtype) -> (Kind, &'static str, &'static str) {
    match dtype {
        ExportDtype::Bf16 => (Kind::BFloat16, "BF16", "bfloat16"),
        ExportDtype::Fp16 => (Kind::Half, "F16", "float16"),
        ExportDtype::Fp32 | ExportDtype::Source => (Kind::Float, "F32", "float32"),
    }
}

/// Writes the header for some tensors, whose values must follow in the same order.
pub fn write_header<'a>(
    out: &mut dyn Write,
    dtype: ExportDtype,
    tensors: impl Iterator<Item = (&'a str, Vec<i64>)>,
) -> io::Result<()> {
    let mut header = Map::from_iter([("__metadata__".into(), json!({"format": "pt"}))]);
    let (mut end, (kind, dtype, _)) = (0, spellings(dtype));
    for (name, shape) in tensors {
        let start = end;
        end += kind.elt_size_in_bytes() as i64 * shape.iter().product::<i64>();
        let entry = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
        header.insert(name.into(), entry);
    }
    let mut text = serde_json::to_vec(&header)?;
    text.resize(text.len().next_multiple_of(8), b' ');
    out.write_all(&(text.len() as u64).to_le_bytes())?;
    out.write_all(&text)
}

pub fn write_values(out: &mut dyn Write, dtype: ExportDtype, flat: &Tensor) -> io::Result<()> {
    let kind = spellings(dtype).0;
    for chunk in flat.split(CHUNK as i64, 0) {
        let mut bytes = vec![0; kind.elt_size_in_bytes() * chunk.numel()];
        chunk.to_device(Device::Cpu).to_kind(kind).copy_data_u8(&mut bytes, chunk.numel());
        out.write_all(&bytes)?;
    }
    Ok(())
}
