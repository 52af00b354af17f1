//! Tensors in safetensors files.

use std::fs::{self, File};
use std::io::Write;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rapt_attn::{DType, Operand, Operands, Pass, Tensor, TensorMut, TensorSpec};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

const DTYPES: [(Dtype, DType); 7] = [
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::BOOL, DType::Bool),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
];

/// A contiguous tensor in memory of its own, which is aligned although a file's tensors need not be.
pub struct Array {
    pub spec: TensorSpec,
    words: Vec<u128>,
}

/// What a file holds.
pub struct Inputs {
    pub arrays: Operands<Array>,
    /// The names that are no input's.
    pub ignored: Vec<String>,
}

/// Where results will be written.
pub struct Destination(PathBuf);

impl Array {
    pub fn zeroed(spec: TensorSpec) -> Result<Self> {
        let count = (spec.elements() * spec.dtype().bytes()).div_ceil(size_of::<u128>());
        let mut words = Vec::new();
        words
            .try_reserve_exact(count)
            .with_context(|| format!("no memory for a tensor of shape {:?}", spec.shape()))?;
        words.resize(count, 0);
        Ok(Self { spec, words })
    }

    pub fn tensor(&self) -> Tensor<'_> {
        Tensor::from_bytes(self.bytes(), self.spec.dtype(), self.spec.shape())
    }

    pub fn tensor_mut(&mut self) -> TensorMut<'_> {
        let spec = self.spec;
        TensorMut::from_bytes(self.bytes_mut(), spec.dtype(), spec.shape())
    }

    fn copied(operand: Operand, view: &TensorView) -> Result<Self> {
        let known = DTYPES.iter().find(|(stored, _)| *stored == view.dtype()).with_context(|| {
            let accepted = DTYPES.map(|(stored, _)| stored.to_string()).join(", ");
            format!("{operand} has dtype {}, but only {accepted} can be read", view.dtype())
        })?;
        let mut array = Self::zeroed(TensorSpec::contiguous(operand, known.1, view.shape())?)?;
        array.bytes_mut().copy_from_slice(view.data());
        Ok(array)
    }

    fn view(&self) -> Result<TensorView<'_>> {
        let known =
            DTYPES.iter().find(|(_, dtype)| *dtype == self.spec.dtype()).context("an output has an unknown type")?;
        Ok(TensorView::new(known.0, self.spec.shape().to_vec(), self.bytes())?)
    }

    fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.spec.byte_range().len()]
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.spec.byte_range().len()]
    }
}

impl Inputs {
    /// Reads the tensors that are named after inputs, in any letter case. q, k and v have to be among them.
    pub fn read(path: &Path) -> Result<Self> {
        ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
        let bytes = fs::read(path)?;
        let file = SafeTensors::deserialize(&bytes)
            .map_err(|error| anyhow!("it is damaged, or not a safetensors file ({error})"))?;
        let mut tensors = file.tensors();
        tensors.sort_by(|a, b| a.0.cmp(&b.0));

        let mut inputs = Self { arrays: Operands::default(), ignored: Vec::new() };
        for (name, view) in tensors {
            let spelling = name.trim().replace(['-', ' '], "_").to_lowercase();
            match Operand::ALL.into_iter().find(|operand| operand.name() == spelling) {
                Some(operand) if is_read(operand) => {
                    ensure!(inputs.arrays.get(operand).is_none(), "{name:?} is the second tensor that means {operand}");
                    inputs.arrays.set(operand, Array::copied(operand, &view)?);
                }
                _ => inputs.ignored.push(name),
            }
        }
        for operand in [Operand::Q, Operand::K, Operand::V] {
            ensure!(
                inputs.arrays.get(operand).is_some(),
                "it has no tensor named {operand}; q, k and v are required, and its other tensors are {}",
                inputs.ignored_names()
            );
        }
        Ok(inputs)
    }

    /// The first few, since a model's checkpoint has hundreds.
    pub fn ignored_names(&self) -> String {
        match self.ignored.split_at_checked(8) {
            Some((first, rest @ [_, ..])) => format!("{first:?} and {} more", rest.len()),
            _ => format!("{:?}", self.ignored),
        }
    }
}

/// The command runs the forward pass, without dropout.
fn is_read(operand: Operand) -> bool {
    let is_foreign = operand.primal().is_some() || operand == Operand::Seed || operand.is_only_for_append();
    !is_foreign && !Operand::TABLES.contains(&operand) && !Pass::Forward.outputs().contains(&operand)
}

impl Destination {
    /// Refuses, before any work is done, a path that cannot be written or should not be replaced.
    pub fn new(path: &Path, input: &Path) -> Result<Self> {
        let destination = Self(fs::canonicalize(path).or_else(|_| path::absolute(path))?);
        ensure!(destination.0 != fs::canonicalize(input)?, "it is the input file; choose another name");
        ensure!(!destination.0.exists() || destination.0.is_file(), "it is not a regular file");
        ensure!(destination.folder().is_dir(), "the folder {} does not exist", destination.folder().display());
        Ok(destination)
    }

    /// Replaces the file in one step, so that it is never left half written.
    pub fn write<'a>(&self, arrays: impl Iterator<Item = (Operand, &'a Array)>) -> Result<()> {
        let views = arrays.map(|(operand, array)| Ok((operand.name(), array.view()?))).collect::<Result<Vec<_>>>()?;
        // Creating the file here gives it the usual permissions, not a temporary file's private ones.
        let mut file = tempfile::Builder::new().make_in(self.folder(), |path| File::create_new(path))?;
        file.write_all(&safetensors::serialize(views, None)?)?;
        file.as_file().sync_all()?;
        file.persist(&self.0).map_err(|failure| failure.error)?;
        Ok(())
    }

    fn folder(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }
}
