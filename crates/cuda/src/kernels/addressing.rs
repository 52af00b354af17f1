//! How kernels reach tensors: element by element, or a tile at a time through the copy engine.

use rapt_core::{DType, Operand, Sequences, Span, Storage, View};
use rapt_ptx::device::TensorMap;
use rapt_ptx::ir::Half;
use rapt_ptx::*;

use super::{Call, Structure};

/// Whether a tensor map can describe `view`.
pub fn is_tileable(view: &View) -> bool {
    let [batch, head, token, column] = view.strides.map(|stride| stride as i128 * view.dtype.bytes() as i128);
    let fits = |bytes: i128, bits: u32| bytes % 16 == 0 && (0..1 << bits).contains(&bytes);
    let contiguous = column == view.dtype.bytes() as i128 || view.shape[3] == 1;
    // A map starts up to 256 rows before its tensor, which must still be an address.
    view.aligned && contiguous && fits(batch, 40) && fits(head, 40) && fits(token, 32)
}

/// Where one head of one sequence lies in a tensor.
#[derive(Clone, Copy)]
pub struct Rows {
    pub entry: I32,
    pub head: I32,
    pub start: I32,
    pub count: I32,
}

impl Rows {
    /// The tokens of `sequence`, which lies at `span`.
    pub fn of(sequences: Sequences, sequence: I32, head: I32, span: Span<I32>) -> Self {
        let entry = if sequences.storage == Storage::Batched { sequence } else { var(0) };
        Self { entry, head, start: span.start, count: span.len }
    }
}

/// A tensor that is reached element by element, whatever its strides.
pub struct Elements {
    start: Global,
    /// In bytes.
    strides: [I64; 4],
}

/// One row of [`Elements`].
#[derive(Clone, Copy)]
pub struct ElementRow {
    pub start: Global,
    stride: I64,
}

impl Elements {
    pub fn declare(parameters: &mut Parameters<Call>, operand: Operand) -> Self {
        Self::declare_at(parameters, move |call| call.tensor(operand))
    }

    /// The operand, if the call has it.
    pub fn declare_given(parameters: &mut Parameters<Call>, structure: &Structure, operand: Operand) -> Option<Self> {
        structure.has(operand).then(|| Self::declare(parameters, operand))
    }

    pub fn declare_at(
        parameters: &mut Parameters<Call>,
        tensor: impl Fn(&Call) -> (u64, View) + Copy + Send + Sync + 'static,
    ) -> Self {
        let start = Global(parameters.scalar(move |call| tensor(call).0));
        Self::starting_at(parameters, start, move |call| tensor(call).1)
    }

    pub fn starting_at<C>(
        parameters: &mut Parameters<C>,
        start: Global,
        view: impl Fn(&C) -> View + Copy + Send + Sync + 'static,
    ) -> Self {
        let stride = |view: View, axis: usize| view.strides[axis] as i64 * view.dtype.bytes() as i64;
        Self { start, strides: [0, 1, 2, 3].map(|axis| parameters.scalar(move |call| stride(view(call), axis))) }
    }

    pub fn row(&self, entry: I32, head: I32, row: I32) -> ElementRow {
        let steps = [entry, head, row].into_iter().zip(self.strides);
        let start = steps.fold(self.start, |address, (index, stride)| address.plus(index.widen() * stride));
        ElementRow { start, stride: self.strides[3] }
    }

    /// The bytes between neighbours along an axis.
    pub fn stride(&self, axis: usize) -> I64 {
        self.strides[axis]
    }

    /// The row of a token, counted from the first of `rows`.
    pub fn token(&self, rows: Rows, token: I32) -> ElementRow {
        self.row(rows.entry, rows.head, rows.start + token)
    }

    /// Stores a warp's 16 rows of floats from `first_row` and `first_column` on, or adds them to what is there.
    pub fn write_floats(&self, values: &Accumulator, rows: Rows, first_row: I32, first_column: u32, add: bool) {
        for row in 0..2 {
            let token = first_row + Accumulator::row_in_warp(row);
            when(token.lt(rows.count), || {
                let start = self.token(rows, token).at(Accumulator::first_column() + first_column as i32);
                for (index, value) in values.row(row).into_iter().enumerate() {
                    let element = start.plus(4 * i64::from(Accumulator::column_offset(index)));
                    if add { element.add_float(value) } else { element.store(value) }
                }
            });
        }
    }

    /// A row of the transposed matrix.
    pub fn column(&self, entry: I32, head: I32, column: I32) -> ElementRow {
        ElementRow { start: self.row(entry, head, var(0)).at(column), stride: self.strides[2] }
    }

    /// The same tensor, from `bytes` into each row on.
    pub fn shifted(&self, bytes: i64) -> Self {
        Self { start: self.start.plus(bytes), strides: self.strides }
    }

    /// The only row of a one-dimensional tensor.
    pub fn vector(&self) -> ElementRow {
        ElementRow { start: self.start, stride: self.strides[3] }
    }
}

impl ElementRow {
    /// The row of this one element.
    pub fn only(element: Global) -> Self {
        Self { start: element, stride: var(0) }
    }

    pub fn at(self, column: I32) -> Global {
        self.start.plus(column.widen() * self.stride)
    }

    /// The rest of the row from `column` on.
    pub fn from(self, column: I32) -> Self {
        Self { start: self.at(column), ..self }
    }

    /// An element of type `dtype`, as a float.
    pub fn read(self, column: I32, dtype: DType) -> F32 {
        decode(self.fetch(column, dtype), dtype)
    }

    /// Starts reading an element, for [`decode`].
    pub fn fetch(self, column: I32, dtype: DType) -> U32 {
        let element = self.at(column);
        if dtype == DType::F64 { narrow(element.load()).cast() } else { element.load_bytes(dtype.bytes()) }
    }

    /// The row from `column` on, with a stride that the assembler knows; and whether it really has that stride.
    pub fn assume_contiguous(self, column: I32, dtype: DType) -> (Self, Pred) {
        let stride = var(dtype.bytes() as i64);
        (Self { start: Self { stride, ..self }.at(column), stride }, self.stride.eq(stride))
    }

    /// An integer of type `dtype`, saturated to 32 bits.
    pub fn integer(self, column: I32, dtype: DType) -> I32 {
        if dtype == DType::I64 { self.at(column).load::<i64>().saturate() } else { self.at(column).load() }
    }

    /// Rounds `value` to an element of type `dtype`.
    pub fn write(self, column: I32, dtype: DType, value: F32) {
        let element = self.at(column);
        match dtype {
            DType::F16 => element.store_bytes(2, U32::pack(Half::F16, [value; 2])),
            DType::BF16 => element.store_bytes(2, U32::pack(Half::BF16, [value; 2])),
            DType::F32 => element.store(value),
            DType::F64 => element.store(value.widen_double()),
            DType::Bool => element.store_bytes(1, value.eq(0.0).select(0, 1)),
            DType::I32 | DType::I64 => unreachable!("no integers are written"),
        }
    }
}

/// A fetched element, as a float.
pub fn decode(bits: U32, dtype: DType) -> F32 {
    match dtype {
        DType::Bool => bits.eq(0).select(0.0, 1.0),
        DType::F16 => bits.unpack(Half::F16)[0],
        DType::BF16 => bits.unpack(Half::BF16)[0],
        DType::F32 | DType::F64 => bits.cast(),
        DType::I32 | DType::I64 => unreachable!("validation admits integers only as lengths and seeds"),
    }
}

/// Rounds a double so that a finite one stays finite: the lowest double must not hide a key.
fn narrow(bits: U64) -> F32 {
    let is_finite = (bits + bits).lt(f64::INFINITY.to_bits() << 1);
    let rounded = bits.narrow_double();
    is_finite.select(rounded.max(f32::MIN).min(f32::MAX), rounded)
}

/// A tensor that the copy engine moves in tiles, without ever touching a row outside the sequence.
///
/// The engine clips only at the end of an axis, so the map has two token axes with one stride. The first is one box
/// long: a box that starts `n` rows before its end moves `n` rows and zero-fills the rest. The second slides that
/// window to the right tokens. Every tile that is moved must have a row in the sequence.
pub struct Tiles {
    map: TensorMapParameter,
    pub shape: TileShape,
    /// The tokens that one copy moves.
    box_rows: I32,
    /// Whether each token's rows are neighbouring heads.
    packs_heads: bool,
}

impl Tiles {
    pub fn declare(parameters: &mut Parameters<Call>, operand: Operand, shape: TileShape) -> Self {
        Self::declare_at(parameters, move |call| call.tensor(operand), shape)
    }

    pub fn declare_at(
        parameters: &mut Parameters<Call>,
        tensor: impl Fn(&Call) -> (u64, View) + Send + Sync + 'static,
        shape: TileShape,
    ) -> Self {
        let map = parameters.tensor_map(move |call| tensor_map(call, tensor(call), shape, shape.rows));
        Self { map, shape, box_rows: var(shape.rows as i32), packs_heads: false }
    }

    /// Tiles that are loaded a run of `rows` at a time.
    pub fn declare_in_runs(
        parameters: &mut Parameters<Call>,
        operand: Operand,
        shape: TileShape,
        rows: impl Fn(&Call) -> u32 + Copy + Send + Sync + 'static,
    ) -> Self {
        let map = parameters.tensor_map(move |call| tensor_map(call, call.tensor(operand), shape, rows(call)));
        Self { map, shape, box_rows: parameters.scalar(move |call| rows(call) as i32), packs_heads: false }
    }

    /// Tiles with the grid's packing of heads.
    pub fn declare_packed(parameters: &mut Parameters<Call>, operand: Operand, shape: TileShape) -> Self {
        let tokens = move |call: &Call| shape.rows >> call.grid(0).packing;
        let map = parameters.tensor_map(move |call| {
            let mut map = tensor_map(call, call.tensor(operand), shape, tokens(call));
            map.tile[3] = shape.rows / tokens(call);
            map.shape[1..4].rotate_right(1);
            map.strides[..3].rotate_right(1);
            map.tile[1..4].rotate_right(1);
            map
        });
        Self { map, shape, box_rows: parameters.scalar(move |call| tokens(call) as i32), packs_heads: true }
    }

    pub fn box_rows(&self) -> I32 {
        self.box_rows
    }

    pub fn warm(&self) {
        self.map.warm();
    }

    /// Fills `slot` with the tile that starts at row `first` of `rows`.
    pub fn fill(&self, slot: Vacant, rows: Rows, first: I32) {
        slot.full.arrive_expecting(self.shape.bytes());
        self.load(slot.data, slot.full, rows, first);
    }

    /// Starts copying that tile, whose bytes `done` is expecting.
    pub fn load(&self, to: Shared, done: Barrier, rows: Rows, first: I32) {
        self.map.load(self.shape.at(&to), self.window(rows, first), done);
    }

    /// Likewise, for as many of its columns from `first_column` on as `tile` has.
    pub fn load_columns(&self, tile: SharedTile, first_column: u32, done: Barrier, rows: Rows, first: I32) {
        self.map.load_columns(tile, first_column, self.window(rows, first), done);
    }

    /// Starts bringing that tile into the cache, if it is whole.
    pub fn prefetch(&self, rows: Rows, first: I32) {
        when((first + self.shape.rows as i32).le(rows.count), || {
            self.map.prefetch(self.shape, self.window(rows, first))
        });
    }

    pub fn store(&self, tile: SharedTile, rows: Rows, first: I32, first_column: impl Value<i32>) {
        self.map.store(tile, first_column, self.window(rows, first));
    }

    fn window(&self, rows: Rows, first: I32) -> [I32; 4] {
        let end = (first + self.box_rows).min(rows.count);
        let (missing, slide) = (first + self.box_rows - end, rows.start + end);
        if self.packs_heads { [rows.head, missing, slide, rows.entry] } else { [missing, slide, rows.head, rows.entry] }
    }
}

fn tensor_map(call: &Call, (address, view): (u64, View), shape: TileShape, box_rows: u32) -> TensorMap {
    // An empty tensor may have any address and strides. No tile of it is ever moved.
    let (address, strides) = if view.shape.contains(&0) { (256, [0; 4]) } else { (address, view.strides) };
    let [entries, heads, tokens, width] = view.shape.map(|size| size.max(1) as u64);
    let [entry, head, token, _] = strides.map(|stride| 2 * stride as u64);
    TensorMap {
        address: address.wrapping_sub(u64::from(box_rows) * token),
        element_bytes: 2,
        shape: [width, box_rows.into(), tokens + 1, heads, entries],
        strides: [token, token, head, entry],
        tile: [shape.panel_columns(), box_rows, 1, 1, 1],
        swizzle: shape.swizzle,
        // Decoding reads every row from memory, once.
        fetches_wide: call.grid(0).streams_keys && width.is_multiple_of(128),
    }
}
