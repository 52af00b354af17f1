//! The switch between Hopper's products and those of every other GPU.

use rapt_ptx::ir::Half;
use rapt_ptx::warp::{self, Left, Window};
use rapt_ptx::*;

/// Who drives the tensor cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Engine {
    /// `wgmma`, fed by the copy engine.
    Warpgroup,
    /// `mma.sync`, fed by `cp.async`.
    Warp,
}

/// A warp's way to multiply.
#[derive(Clone, Copy)]
pub(super) struct Multiplier {
    pub engine: Engine,
    pub half: Half,
    /// The first of the warp's 16 rows in a left operand in shared memory.
    pub warp_row: I32,
}

/// A sum, the operands of the products that go into it, and whether they add to what it holds.
pub(super) struct Product<'a> {
    pub sum: &'a Accumulator,
    pub factors: Vec<(Lhs<'a>, SharedTile<'a>)>,
    pub accumulates: bool,
}

impl Multiplier {
    /// Computes each product, of `a · b` or, if `transposed`, of `a · bᵀ`.
    pub fn multiply(self, products: &[Product], transposed: bool) {
        if self.engine == Engine::Warp {
            return products.iter().for_each(|product| self.multiply_in_warp(product, transposed));
        }
        let mut last = None;
        for Product { sum, factors, accumulates } in products {
            last = Some(multiply_all(self.half, sum, factors, transposed, *accumulates));
        }
        last.map(Pending::wait);
    }

    fn multiply_in_warp(self, Product { sum, factors, accumulates }: &Product, transposed: bool) {
        if !accumulates {
            sum.update(|_, _, _| var(0.0));
        }
        let add = if transposed { warp::add_product_transposed } else { warp::add_product };
        for &(a, b) in factors {
            let a = match a {
                Lhs::Shared(tile) => Left::Rows(Window::from(tile).rows(self.warp_row, 16)),
                Lhs::Registers(fragments) => Left::Registers(std::slice::from_ref(fragments)),
            };
            add(self.half, std::slice::from_ref(sum), a, b);
        }
    }
}
