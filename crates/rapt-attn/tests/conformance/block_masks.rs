//! A mask's sparsity, worked out beforehand.

use rapt_attn::Operand::{SequsedK, Table0};
use rapt_attn::{Attention, BlockMask, Device, Result, Tensor, TensorMut, Tensors, f16};

use crate::target::Target;

const SHAPE: [usize; 4] = [2, 200, 1, 8];

/// Causal inside documents, in two sequences.
struct Call {
    attention: Attention,
    documents: Vec<i32>,
    used: [i32; 2],
    queries: usize,
}

impl Call {
    fn new(reach: i32) -> Self {
        let attention = Attention::new()
            .mask_mod(|at| at.int(Table0, [at.query]).eq(at.int(Table0, [at.key])) & at.key.le(at.query + reach));
        Self { attention, documents: (0..200).map(|token| token / 128).collect(), used: [200, 100], queries: 200 }
    }

    fn on_tensors<T>(&self, block_mask: Option<&BlockMask>, work: impl FnOnce(&mut Tensors) -> T) -> (T, Vec<f16>) {
        let values: Vec<_> = (0..SHAPE.iter().product()).map(|n: usize| f16::from_f32((n as f32).sin())).collect();
        let (shape, mut out) = ([2, self.queries, 1, 8], vec![f16::NAN; 16 * self.queries]);
        let (q, k) = (Tensor::new(&values[..out.len()], &shape), Tensor::new(&values, &SHAPE));
        let mut tensors = Tensors::new(q, k.clone(), k, TensorMut::new(&mut out, &shape))
            .with(Table0, Tensor::new(&self.documents, &[200]))
            .with(SequsedK, Tensor::new(&self.used, &[2]));
        if let Some(block_mask) = block_mask {
            tensors = tensors.with_block_mask(block_mask);
        }
        (work(&mut tensors), out)
    }

    fn block_mask(&self, device: &Device) -> BlockMask {
        self.on_tensors(None, |tensors| self.attention.block_mask(device, tensors)).0.unwrap()
    }

    fn run(&self, device: &Device, block_mask: Option<&BlockMask>) -> Result<Vec<f16>> {
        let (result, out) = self.on_tensors(block_mask, |tensors| self.attention.plan(device, tensors)?.run(tensors));
        result.map(|()| out)
    }
}

pub fn a_block_mask_changes_no_bit(target: Target) {
    let (call, device) = (Call::new(0), target.device(0));
    let block_mask = call.block_mask(&device);
    // Each document's triangle has three blocks, one of them whole. The second sequence has only the first's keys.
    assert_eq!(block_mask.blocks(), [9, 3]);
    for device in [device, Device::cpu()] {
        assert_eq!(call.run(&device, Some(&block_mask)).unwrap(), call.run(&device, None).unwrap());
    }
}

pub fn a_block_mask_of_another_call_is_refused(target: Target) {
    let device = target.device(0);
    let block_mask = Call::new(0).block_mask(&device);
    let others = [
        (Call::new(1), "another mask_mod, or one with other numbers"),
        (Call { documents: vec![0; 200], ..Call::new(0) }, "table0 is not what block_mask was made with"),
        (Call { used: [200, 101], ..Call::new(0) }, "seqused_k is not what block_mask was made with"),
        (Call { queries: 199, ..Call::new(0) }, "[2, 1, 200, 200], but the call needs [2, 1, 199, 200]"),
        (Call { queries: 64, ..Call::new(0) }, "but this call's must be int32 [2, 1, 1, 2]"),
    ];
    for (call, message) in others {
        let error = call.run(&device, Some(&block_mask)).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
