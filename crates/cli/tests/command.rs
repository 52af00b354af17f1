//! Runs the `rapt` command as a user does, on a machine that seems to have no GPU.

use std::fs;
use std::process::{Command, Output};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/smollm2.safetensors");

/// A name, a type, a shape and the values.
type Entry<'a> = (&'a str, Dtype, &'a [usize], &'a [f32]);

/// Two tokens with equal scores, so that each output is a mean of values.
const Q: Entry = ("q", Dtype::F32, &[1, 2, 1, 1], &[0.0, 0.0]);
const K: Entry = ("k", Dtype::F32, &[1, 2, 1, 1], &[1.0, 2.0]);
const V: Entry = ("v", Dtype::F32, &[1, 2, 1, 1], &[2.0, 6.0]);

/// A scratch folder to run in.
struct Folder(TempDir);

impl Folder {
    /// Holds a file named `in`.
    fn with(entries: &[Entry]) -> Self {
        let encode = |&(_, dtype, _, values): &Entry| -> Vec<u8> {
            match dtype {
                Dtype::F32 => values.iter().flat_map(|x| x.to_le_bytes()).collect(),
                Dtype::I32 => values.iter().flat_map(|&x| (x as i32).to_le_bytes()).collect(),
                _ => values.iter().map(|&x| x as u8).collect(),
            }
        };
        let data: Vec<_> = entries.iter().map(encode).collect();
        let views = entries
            .iter()
            .zip(&data)
            .map(|(&(name, dtype, shape, _), data)| (name, TensorView::new(dtype, shape.to_vec(), data).unwrap()));
        let folder = Self(TempDir::new().unwrap());
        folder.write("in", &safetensors::serialize(views, None).unwrap());
        folder
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rapt"));
        command.args(line.split(' ')).current_dir(&self.0).env("CUDA_VISIBLE_DEVICES", "");
        command
    }

    #[track_caller]
    fn succeed(&self, line: &str) -> String {
        let Output { status, stdout, stderr } = self.command(line).output().unwrap();
        assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    #[track_caller]
    fn fail(&self, line: &str, expected: &str) {
        let output = self.command(line).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            matches!(output.status.code(), Some(1 | 2)) && message.contains(expected),
            "{}: {message}",
            output.status
        );
    }

    /// One of the tensors that running on `in` with these flags writes.
    fn result(&self, flags: &str, name: &str) -> Vec<f32> {
        self.succeed(format!("run in --check -o result {flags}").trim_end());
        let bytes = self.read("result");
        let file = SafeTensors::deserialize(&bytes).unwrap();
        file.tensor(name).unwrap().data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
    }
}

#[test]
fn the_sample_passes_its_check() {
    let folder = Folder::with(&[]);
    folder.write("in", &fs::read(SAMPLE).unwrap());
    let report = folder.succeed("run in --causal --check");
    for part in ["9 query heads on 3 key heads", "no GPU", "device  cpu", "plan", "TFLOP/s", "check   passed"] {
        assert!(report.contains(part), "{part:?} is not in\n{report}");
    }
}

#[test]
fn flags_change_the_result() {
    let folder = Folder::with(&[Q, K, V]);
    assert_eq!(folder.result("", "out"), [4.0, 4.0]);
    assert_eq!(folder.result("--causal", "out"), [2.0, 4.0]);
    assert_eq!(folder.result("--layout BHSD --device CPU", "out"), [2.0, 6.0]);
    assert!((folder.result("--lse", "lse")[0] - 2_f32.ln()).abs() < 1e-6);

    let one_query = Folder::with(&[("q", Dtype::F32, &[1, 1, 1, 1], &[1.0]), K, V]);
    assert_eq!(one_query.result("--scale 1e3", "out"), [6.0]);
    assert_eq!(one_query.result("--scale -1e3", "out"), [2.0]);
    assert_eq!(one_query.result("--scale 0 --causal", "out"), [4.0]);
    assert_eq!(one_query.result("--scale 0 --causal --align top_left", "out"), [2.0]);
}

#[test]
fn variants_change_the_result() {
    let folder = Folder::with(&[Q, K, V]);
    assert_eq!(folder.result("--window 0,", "out"), [4.0, 6.0]);
    assert_eq!(folder.result("--window ,0", "out"), [2.0, 4.0]);
    assert_eq!(folder.result("--chunk 1", "out"), [2.0, 6.0]);
    folder.fail("run in --window -1,0", "it must be two counts of keys");
    folder.fail("run in --softcap 0", "softcap is 0");

    let one_query = Folder::with(&[("q", Dtype::F32, &[1, 1, 1, 1], &[1.0]), K, V]);
    assert_eq!(one_query.result("--scale 1e3 --softcap 1", "out"), [4.0]);
    assert_eq!(Folder::with(&[Q, K, V, ("alibi_slopes", Dtype::F32, &[1], &[1e3])]).result("", "out"), [2.0, 6.0]);
    assert_eq!(Folder::with(&[Q, K, V, ("sinks", Dtype::F32, &[1], &[0.0])]).result("--chunk 1", "out"), [1.0, 3.0]);
}

#[test]
fn optional_tensors_are_found_by_name() {
    assert_eq!(Folder::with(&[Q, K, V, ("Mask", Dtype::BOOL, &[2], &[0.0, 1.0])]).result("", "out"), [6.0, 6.0]);
    assert_eq!(Folder::with(&[Q, K, V, ("seqused-k", Dtype::I32, &[1], &[1.0])]).result("", "out"), [2.0, 2.0]);
    let [k, v] = [K, V].map(|(name, dtype, _, values)| -> Entry { (name, dtype, &[2, 1, 1, 1], values) });
    let paged = Folder::with(&[Q, k, v, ("page_table", Dtype::I32, &[1, 2], &[1.0, 0.0])]);
    assert_eq!(paged.result("--causal --batch-invariant", "out"), [6.0, 4.0]);
    let report = Folder::with(&[Q, K, V, ("attn_mask", Dtype::U8, &[1], &[1.0])]).succeed("run in");
    assert!(report.contains(r#"ignored ["attn_mask"]"#), "{report}");
}

#[test]
fn bad_tensors_are_named() {
    let cases: [(&[Entry], &str); 5] = [
        (
            &[Q, K, ("value", V.1, V.2, V.3)],
            r#"no tensor named v; q, k and v are required, and its other tensors are ["value"]"#,
        ),
        (&[Q, K, V, ("Q", Q.1, Q.2, Q.3)], "second tensor that means q"),
        (&[Q, K, ("v", V.1, &[1, 1, 2, 1], V.3)], "v has shape [1, 1, 2, 1]"),
        (&[Q, K, V, ("mask", Dtype::U8, &[1], &[1.0])], "mask has dtype U8"),
        (&[Q, K, V, ("seqused_k", Dtype::I32, &[1], &[3.0])], "seqused_k[0] is 3, but must be from 0 to 2"),
    ];
    cases.iter().for_each(|(entries, expected)| Folder::with(entries).fail("run in", expected));
}

#[test]
fn damaged_and_missing_files_are_named() {
    let folder = Folder::with(&[Q, K, V]);
    let whole = folder.read("in");
    for bytes in [&[], &whole[..20], &whole[..whole.len() - 1], b"q,k,v\n1,2,3\n", &[0xff; 64]] {
        folder.write("bad", bytes);
        folder.fail("run bad", "cannot read bad: it is damaged, or not a safetensors file");
    }
    folder.fail("run absent", "cannot read absent");
    folder.fail("run .", "not a regular file");
}

#[test]
fn bad_flags_and_missing_devices_are_named() {
    let folder = Folder::with(&[Q, K, V]);
    folder.fail("run in --device cuda", "cannot run on cuda:0");
    folder.fail("run in --device tpu", "auto, cpu, cuda or cuda:N");
    folder.fail("run in --layout sbhd", r#"must be "bshd" or "bhsd""#);
    folder.fail("run in --scale nan", "must be finite");
}

#[test]
fn writing_destroys_nothing() {
    let folder = Folder::with(&[Q, K, V]);
    let input = folder.read("in");
    folder.write("old", b"kept");
    folder.fail("run in -o ./in", "it is the input file");
    folder.fail("run in -o .", "not a regular file");
    folder.fail("run in -o absent/result", "does not exist");
    folder.fail("run in --scale inf -o old", "must be finite");
    assert_eq!((folder.read("in"), folder.read("old")), (input, b"kept".to_vec()));
    assert_eq!(fs::read_dir(&folder.0).unwrap().count(), 2);
}

#[test]
fn a_closed_pipe_does_not_stop_the_work() {
    let folder = Folder::with(&[Q, K, V]);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = folder.command("run in -o result").stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    assert!(SafeTensors::deserialize(&folder.read("result")).unwrap().tensor("out").is_ok());
}

#[test]
fn info_lists_the_cpu() {
    let report = Folder::with(&[]).succeed("info");
    assert!(report.contains("device  cpu (") && !report.contains("cuda:0"), "{report}");
}

#[test]
fn ptx_follows_its_flags() {
    let folder = Folder::with(&[]);
    let [plain, half, causal] = ["ptx", "ptx --dtype fp16", "ptx --causal"].map(|line| folder.succeed(line));
    assert!(plain.contains(".target sm_90a") && plain.contains("wgmma") && plain.contains(".bf16.bf16"));
    assert!(half.contains(".f16.f16"));
    assert_ne!(plain, causal);
    for (architecture, target) in [("sm_86", ".target sm_80\n"), ("sm_120", ".target sm_90\n")] {
        let ptx = folder.succeed(&format!("ptx --arch {architecture} --backward"));
        assert!(ptx.contains(target) && ptx.contains("mma.sync") && !ptx.contains("wgmma"));
    }
    folder.fail("ptx --arch sm_75", "sm_80, sm_86");
    folder.fail("ptx --width 640", "512");
    folder.fail("ptx --heads 6 --kv-heads 4", "must divide");
}
