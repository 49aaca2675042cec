use std::io::Write;
use std::sync::Arc;

use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use super::*;

const FORMATS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/inputs/formats");

fn read(name: &str, content: impl AsRef<[u8]>, keys: &str) -> Result<Vec<i64>, Failure> {
    let scratch = Scratch::new();
    scratch.write(name, content);
    Ok(stream(&corpus(&scratch, 300, &format!("path = '{name}'\n{keys}"))?))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(unit).collect()
}

fn parquet(rows: &[Option<&str>]) -> Vec<u8> {
    let schema =
        Arc::new(parse_message_type("message m { optional binary text (UTF8); }").unwrap());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, Default::default()).unwrap();
    for rows in rows.chunks(2) {
        let values: Vec<ByteArray> = rows.iter().flatten().map(|text| (*text).into()).collect();
        let levels: Vec<_> = rows.iter().map(|row| i16::from(row.is_some())).collect();
        let mut group = writer.next_row_group().unwrap();
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<ByteArrayType>().write_batch(&values, Some(&levels), None).unwrap();
        column.close().unwrap();
        group.close().unwrap();
    }
    writer.into_inner().unwrap()
}

fn npy(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape}), }}\n");
    [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

#[test]
fn text_reads_the_same_in_every_encoding_and_compression() {
    // The text is long enough for characters and surrogate pairs to straddle every kind of block.
    let text = "é 🙂 注\r\n.".repeat(12_000);
    let (plain, marked) = (text.as_bytes(), format!("\u{feff}{text}"));
    for (name, content) in [
        ("a.txt", plain.to_vec()),
        ("mark.txt", marked.clone().into_bytes()),
        ("little.txt", utf16(&marked, u16::to_le_bytes)),
        ("big.txt.gz", gzip(&utf16(&marked, u16::to_be_bytes))),
        ("two-members", [gzip(&plain[..1001]), gzip(&plain[1001..])].concat()),
        ("a.zst", zstd::encode_all(plain, 1).unwrap()),
    ] {
        assert!(read(name, content, "").unwrap() == bytes(&text), "{name}");
    }
}

#[test]
fn records_are_joined_by_a_separator() {
    let lines = "{\"text\": \"one\"}\r\n\n{\"text\": \"\"}\n{\"id\": 2, \"text\": \"t\\u00e9\"}";
    for (name, content, keys) in [
        ("a.jsonl", lines.into(), ""),
        ("a.json.gz", gzip(lines.as_bytes()), ""),
        ("a.jsonl", r#"{"a": NaN, "b": "\"", "c": [-Infinity], "text": "one\nté"}"#.into(), ""),
        ("records.txt", lines.into(), ""),
        ("a.jsonl", r#"{"a": {"b": "one\nté"}}"#.into(), "field = 'a.b'"),
        ("a.parquet", parquet(&[Some("one"), Some(""), None, Some("té")]), ""),
        ("part-00000", r#"{"n": NaN, "s": "\ud83d", "e": 1e999, "text": "one\nté"}"#.into(), ""),
        ("a.jsonl", "{\"text\": NaN}\n{\"id\": 7}\nnull\n{\"text\": \"one\\nté\"}".into(), ""),
        ("a.json", r#"[{"text": "one", "n": [NaN, "]}\\"]},{"text": "té"}]"#.into(), ""),
        (
            "array",
            "\u{feff}[\r\n {\r\n \"text\": \"one\"\r\n },\r\n {\"text\": \"té\"}\r\n]".into(),
            "",
        ),
        ("pretty.json", "{\n \"text\": \"one\"\n}\n{\n \"text\": \"té\"\n}\n".into(), ""),
        ("a.csv", "\u{feff}id,text\r\n1,one\r\n2,\r\n,\r\n\r\n3,\"té\"".into(), ""),
        ("a.csv.gz", gzip("text; id\n\"one\nté\";1,5\n".as_bytes()), ""),
        ("a.csv", "ID, Text\n1, one\n2, té\n".into(), ""),
        ("a.tsv", "text\tid\none\t1\nté\t2\n".into(), ""),
    ] {
        assert_eq!(read(name, content, keys).unwrap(), bytes("one\nté\n"), "{name}");
    }
}

#[test]
fn the_files_of_data_tools_are_read() {
    for name in [
        "a.jsonl.xz",
        "a.jsonl.bz2",
        "brotli.parquet",
        "lz4.feather",
        "categorical.feather",
        "saved",
        "saved/train",
    ] {
        let corpus = corpus(&Scratch::new(), 256, &format!("path = '{FORMATS}/{name}'")).unwrap();
        assert_eq!(stream(&corpus), bytes("one\nté\n"), "{name}");
    }
    for name in
        ["a.jsonl.xz", "a.jsonl.bz2", "lz4.feather", "saved/train/data-00000-of-00002.arrow"]
    {
        let whole = std::fs::read(format!("{FORMATS}/{name}")).unwrap();
        assert_refused(read(name, &whole[..whole.len() - 20], ""), "cannot be read");
    }
}

#[test]
fn quotes_in_tables_are_read_as_their_writers_meant_them() {
    for (name, rows) in [
        ("python.csv", "id,text\n1,\"\"\"Go\"\", he said\"\n"),
        ("spark.csv", "id,text\n1,\"\\\"Go\\\", he said\"\n"),
        ("python.tsv", "id\ttext\n1\t\"\"\"Go\"\", he said\"\n"),
        ("unquoted.tsv", "id\ttext\n1\t\"Go\", he said\n"),
    ] {
        assert_eq!(read(name, rows, "").unwrap(), bytes("\"Go\", he said\n"), "{name}");
    }
    let paths = read(
        "spark.csv",
        r#"text
"\"C:\dir\" \\"
D:\new"#,
        "",
    );
    assert_eq!(paths.unwrap(), bytes("\"C:\\dir\" \\\nD:\\new\n"));
}

#[test]
fn text_that_starts_like_json_stays_text() {
    for text in ["[Intro]\nla la", "{ not JSON }\nat all", "[{a}]"] {
        assert_eq!(read("song", text, "").unwrap(), bytes(text));
    }
}

#[test]
fn token_files_are_read_in_their_own_type() {
    let tokens = [1u16, 299, 0, 7, 256, 3];
    let narrow: Vec<_> = tokens.iter().flat_map(|it| it.to_le_bytes()).collect();
    let wide: Vec<_> = tokens.iter().flat_map(|it| u32::from(*it).to_le_bytes()).collect();
    let big: Vec<_> = tokens.iter().flat_map(|it| i64::from(*it).to_be_bytes()).collect();
    let mut llmc: Vec<_> = [20240520u32, 1, 6].iter().flat_map(|it| it.to_le_bytes()).collect();
    llmc.resize(1024, 0);
    for (name, content, keys) in [
        ("a.bin", narrow.clone(), ""),
        ("a.bin", wide.clone(), "dtype = 'uint32'"),
        ("a.bin", [llmc, narrow.clone()].concat(), ""),
        ("a.npy", npy("<u2", "6,", &narrow), ""),
        ("a.npy", npy(">i8", "2, 3", &big), ""),
    ] {
        assert_eq!(read(name, content, keys).unwrap(), tokens.map(i64::from), "{name} {keys}");
    }
    assert_refused(read("a.bin", wide, ""), "every second token is 0");
}

#[test]
fn folders_and_globs_give_their_files_in_order() {
    let scratch = Scratch::new();
    for (name, text) in [("d/b.txt", "2"), ("d/a.txt", "1"), ("d/c/x.md", "3"), ("d/.hidden", "0")]
    {
        scratch.write(name, text);
    }
    scratch.write("t/1.bin", [1, 0]);
    scratch.write("t/2.bin", []);
    scratch.write("t/3.bin", [2, 0, 3, 0]);
    let read = |path| corpus(&scratch, 256, &format!("path = '{path}'")).map(|it| stream(&it));
    assert_eq!(read("d").unwrap(), bytes("123"));
    assert_eq!(read("d/**/*.txt").unwrap(), bytes("12"));
    assert_eq!(read("t").unwrap(), [1, 2, 3]);
    assert_refused(read("d/*.csv"), "has no files");
    assert_refused(read("e"), "train.toml:5: data.path");
    scratch.write("d/z.jsonl", "{}");
    assert_refused(read("d"), "holds plain text but");
}

#[test]
fn nothing_is_misread_in_silence() {
    let packed = gzip(DEMO_TEXT.repeat(3).as_bytes());
    let squeezed = zstd::encode_all(DEMO_TEXT.as_bytes(), 1).unwrap();
    let good = "{\"text\": \"one\"}\n";
    for (name, content, words) in [
        ("a.txt", b"one\ncaf\xe9\n".to_vec(), "a.txt:2: is not UTF-8"),
        ("a.txt", utf16(DEMO_TEXT, u16::to_le_bytes), "UTF-16 without a byte-order mark"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n".into(), "Git LFS pointer"),
        ("a.txt", b"PK\x03\x04".into(), "zip archive"),
        ("a.txt", Vec::new(), "has 0 tokens"),
        ("a.csv", b"id,body\n".into(), "set data.field to one of [\"id\", \"body\"]"),
        ("a.csv", b"id,text\n1,a\n2,b, c\n".into(), "a.csv:3: has 3 cells, but the header has 2"),
        ("a.csv", b"id,text\n1,a\n2,\"b\n3,c\n".into(), "a.csv:3: opens a quote"),
        ("a.csv", b"id, text\n1, \"a\"\n".into(), "a.csv:2: has a space before a quote"),
        ("a.csv", b"id,text\n1,caf\xe9\n".into(), "a.csv:2: is not UTF-8"),
        ("a.gz", packed[..packed.len() - 20].into(), "a.gz: cannot be read"),
        ("a.zst", squeezed[..squeezed.len() - 20].into(), "a.zst: cannot be read"),
        (
            "a.jsonl",
            b"{\"body\": \"x\"}".into(),
            "no field \"text\"; set data.field to one of [\"body\"]",
        ),
        ("a.jsonl", b"{\"text\": null}\n{}".into(), "null, empty or missing in all 2 records"),
        (
            "a.jsonl",
            format!("{good}\n{{\"text\": 5}}").into(),
            "a.jsonl:3: \"text\" is 5, not text",
        ),
        ("a.jsonl", format!("{good}{{\"text\": \"tw").into(), "a.jsonl:2: is not JSON"),
        ("a.jsonl", format!("{good}[1]").into(), "a.jsonl:2: is no record"),
        (
            "a.jsonl",
            format!("{good}{{\"text\": \"\\ud83d\"}}").into(),
            "a.jsonl:2: \"text\" is no valid text",
        ),
        ("a.json", format!("[{good},").into(), "a.json:2: ends before its array does"),
        ("a.json", format!("[{good},{{\n\"text\" 5}}]").into(), "a.json:3: is not JSON"),
        ("a.parquet", parquet(&[None, None, None]), "missing in all 3 records"),
        ("a.parquet", parquet(&[Some("one")])[..60].into(), "a.parquet: cannot be read"),
        ("a.bin", vec![1, 0, 44, 1], "token 300 at index 1 is beyond the model's vocabulary"),
        ("a.bin", vec![1, 0, 2], "no whole number of 2-byte tokens"),
        ("a.npy", npy("<i2", "2,", &[1, 0, 156, 255]), "token -100 at index 1"),
        ("a.npy", npy("<f4", "1,", &[0; 4]), "not integers"),
        ("a.npy", npy("<u2", "9,", &[0; 4]), "is truncated"),
    ] {
        assert_refused(read(name, content, ""), words);
    }
    assert_refused(read("a.parquet", parquet(&[Some("a")]), "field = 'b'"), "one of [\"text\"]");
    let scratch = Scratch::new();
    scratch.write("a.txt", "one\ntwo\né");
    assert_refused(corpus(&scratch, 128, "path = 'a.txt'"), "a.txt:3: token 195");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_file_is_read_or_refused(kind in 0..7usize, at in 0..400usize, byte: u8) {
        let (name, mut content) = match kind {
            0 => ("a.npy", npy("<u2", "2, 2", &[1; 8])),
            1 => ("a.parquet", parquet(&[Some("one"), Some("two")])),
            2 => ("a.jsonl.gz", gzip(b"{\"text\": \"one\"}")),
            3 => ("a.json", br#"[{"text": "one"}, {"a": [NaN], "text": "two"}]"#.into()),
            4 => ("a.csv", b"id,text\n1,\"one, two\"\n2,three\n".into()),
            5 => ("a.arrow", std::fs::read(format!("{FORMATS}/lz4.feather")).unwrap()),
            _ => ("a.txt", utf16("\u{feff}one 🙂", u16::to_le_bytes)),
        };
        let at = at % content.len();
        content[at] = byte;
        match read(name, content, "") {
            Ok(tokens) => prop_assert!(tokens.iter().all(|token| (0..300).contains(token))),
            Err(failure) => prop_assert_eq!(failure.code, 2),
        }
    }
}
