//! A kernel as data: what the builder records, the printer turns into PTX, and the simulator runs.
//!
//! Each [`Op`] stands for the PTX instruction that its documentation names, with that instruction's semantics.

#![allow(missing_docs, reason = "fields are named as the PTX manual names the operands")]

/// The type of a register or an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Pred,
    U32,
    S32,
    U64,
    S64,
    F32,
}

/// A 16-bit float format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Half {
    F16,
    BF16,
}

/// An index into [`Kernel::registers`]. Registers may be assigned more than once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register(pub u32);

/// A source operand. Any register of the right size may be read as any type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Register(Register),
    /// The value's bits, zero-extended.
    Constant(u64),
}

/// A register plus a constant number of bytes: 32 bits wide for shared memory, 64 for global memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub base: Register,
    pub offset: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Global,
    Shared,
}

/// Grids, clusters and CTAs are one-dimensional.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Special {
    /// `%tid.x`
    Thread,
    /// `%ctaid.x`
    Cta,
    /// `%nctaid.x`
    CtaCount,
    /// The address of dynamic shared memory, a multiple of 1024.
    SharedBase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unary {
    Move,
    Not,
    Neg,
    Abs,
    /// `ex2.approx.ftz`
    Exp2,
    /// `lg2.approx.ftz`
    Log2,
    /// `rcp.approx.ftz`
    Recip,
    /// `sqrt.approx`
    Sqrt,

    /// `cvt.rmi`
    Floor,
    /// `popc`
    CountOnes,
}

/// Integer operations wrap. Float operations round to nearest and are never fused; `Min` and `Max` ignore a NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// `mul.hi`
    MulHigh,
    /// `mul.rn.f16x2`, on a `U32`.
    MulHalves,
    /// For floats, `div.full`.
    Div,
    Min,
    Max,
    And,
    Or,
    Xor,
    /// The amount is a `U32`, clamped to the type's width.
    Shl,
    /// As `Shl`; arithmetic for signed types.
    Shr,
}

/// All are false if either side is NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Eq,
    Lt,
    Le,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conversion {
    /// `cvt` between integer types: truncates, or extends as the source's signedness says.
    Integer { to: Type, from: Type },
    /// One half of a 32-bit register, as an `f32`.
    Widen { from: Half, high: bool },
    /// `cvt.rn.f32.s32`
    IntToFloat,
    /// `cvt.rzi.s32.f32`, which saturates and makes zero of NaN.
    FloatToInt,
    /// `cvt.rn.f32.f64`, from a 64-bit register.
    NarrowDouble,
    /// `cvt.f64.f32`, to a 64-bit register.
    WidenDouble,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shuffle {
    /// `idx`
    Index,
    /// `bfly`
    Xor,
    /// `up`: a lane with no source keeps its own value.
    Up,
}

/// The left operand of a `wgmma`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lhs {
    /// A 64-bit matrix descriptor, K-major unless `transposed`.
    Shared {
        descriptor: Register,
        transposed: bool,
    },
    Registers([Register; 4]),
}

/// How much of its source a `cp.async` reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Portion {
    All,
    /// `src-size`
    First(Source),
    /// `ignore-src`: nothing where the predicate holds, and all elsewhere.
    AllUnless(Register),
}

/// One instruction. Warp-wide ones (`.sync`, `.aligned`) need all 32 lanes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Op {
    Special {
        dst: Register,
        which: Special,
    },
    /// The value of a scalar parameter, or the generic address of a tensor map.
    Parameter {
        dst: Register,
        index: usize,
    },
    Unary {
        op: Unary,
        ty: Type,
        dst: Register,
        a: Source,
    },
    Binary {
        op: Binary,
        ty: Type,
        dst: Register,
        a: Source,
        b: Source,
    },
    /// `mul.wide.u32`, with the product's halves apart.
    MulWide {
        low: Register,
        high: Register,
        a: Source,
        b: Source,
    },
    /// `fma.rn.f32`
    Fma {
        dst: Register,
        a: Source,
        b: Source,
        c: Source,
    },
    /// `setp`
    Compare {
        how: Comparison,
        ty: Type,
        dst: Register,
        a: Source,
        b: Source,
    },
    /// `selp`
    Select {
        ty: Type,
        dst: Register,
        condition: Register,
        yes: Source,
        no: Source,
    },
    Convert {
        how: Conversion,
        dst: Register,
        a: Source,
    },
    /// `cvt.rn.{f16x2,bf16x2}.f32`
    Pack {
        to: Half,
        dst: Register,
        low: Source,
        high: Source,
    },
    /// `mov.b64 dst, {low, high}`
    Join {
        dst: Register,
        low: Source,
        high: Source,
    },

    /// `ld` of 1, 2 or 4 consecutive elements of `bytes` each, aligned to their total size and zero-extended.
    Load {
        space: Space,
        bytes: u32,
        dst: Vec<Register>,
        from: Address,
    },
    /// `st`, shaped as `Load`; stores each value's low `bytes`.
    Store {
        space: Space,
        bytes: u32,
        to: Address,
        values: Vec<Source>,
    },

    /// `atom.relaxed.gpu.global.add.u32`
    AtomicAdd {
        dst: Register,
        at: Address,
        value: Source,
    },
    /// `st.relaxed.gpu.global.b64`
    AtomicStore {
        at: Address,
        value: Register,
    },
    /// `red.relaxed.gpu.global.add.u64`
    WideAdd {
        at: Address,
        value: Register,
    },
    /// `red.relaxed.gpu.global.add.f32`
    FloatAdd {
        at: Address,
        value: Source,
    },
    /// `ld.acquire.gpu.global.u32`, repeated until it gives `least` or more; then `fence.proxy.async.global`.
    CounterWait {
        at: Address,
        least: Source,
    },
    /// As `CounterWait`, but it reads once and gives what it found.
    CounterRead {
        dst: Register,
        at: Address,
    },
    /// `red.release.gpu.global.add.u32` of one. A bulk copy that has been awaited needs no proxy fence before it.
    CounterRaise {
        at: Address,
    },
    /// `stmatrix.sync.aligned.m8n8.{x1,x2,x4}.shared.b16`, with `.trans` if `transposed`, which needs `sm_90`.
    StoreMatrix {
        to: Address,
        values: Vec<Register>,
        transposed: bool,
    },
    /// `ldmatrix.sync.aligned.m8n8.{x1,x2,x4}.shared.b16`, with `.trans` if `transposed`.
    LoadMatrix {
        dst: Vec<Register>,
        from: Address,
        transposed: bool,
    },

    /// `shfl.sync` over the whole warp.
    Shuffle {
        mode: Shuffle,
        dst: Register,
        value: Source,
        lane: Source,
    },
    /// `vote.sync.any.pred`
    Any {
        dst: Register,
        condition: Register,
    },
    /// `vote.sync.ballot.b32`
    Ballot {
        dst: Register,
        condition: Register,
    },
    /// `elect.sync`: true in one lane, always the same one.
    Elect {
        dst: Register,
    },
    /// `bar.warp.sync`
    SyncWarp,
    /// `bar.sync id, threads`, or `bar.arrive` unless `wait`.
    NamedBarrier {
        id: Source,
        threads: u32,
        wait: bool,
    },
    /// `barrier.cluster.arrive.relaxed`
    ClusterArrive,
    /// `barrier.cluster.wait`
    ClusterWait,

    /// `mbarrier.init`
    BarrierInit {
        at: Address,
        arrivals: u32,
    },
    /// `mbarrier.arrive`, with `.expect_tx` if `expect_bytes` is given.
    BarrierArrive {
        at: Address,
        expect_bytes: Option<Source>,
    },
    /// `mbarrier.try_wait.parity`, repeated until it succeeds.
    BarrierWait {
        at: Address,
        parity: Source,
    },
    /// `fence.mbarrier_init.release.cluster`
    FenceBarrierInit,
    /// `fence.proxy.async.shared::cta`
    FenceAsyncProxy,

    /// `mapa`: the address of the same place in the shared memory of CTA `rank` of the cluster.
    MapShared {
        dst: Register,
        address: Register,
        rank: Source,
    },
    /// `st.async` of 2 or 4 words, whose bytes `barrier` counts. Both addresses come from `MapShared`, for one CTA.
    Send {
        to: Address,
        values: Vec<Source>,
        barrier: Address,
    },

    /// `cp.async` of 4, 8 or 16 bytes. Those that are not read become zero.
    Copy {
        size: u32,
        to: Address,
        from: Address,
        read: Portion,
    },
    /// `cp.async.mbarrier.arrive`: keeps the phase open until the thread's copies so far have landed.
    CopyArrive {
        at: Address,
    },
    /// `cp.async.wait_all`
    CopyWait,
    /// `cp.async.commit_group`
    CopyCommit,
    /// `cp.async.wait_group`
    CopyWaitGroups {
        pending: u32,
    },

    /// `cp.async.bulk.tensor` into shared memory. Coordinates are signed, innermost first.
    TensorLoad {
        to: Address,
        map: Register,
        at: Vec<Source>,
        barrier: Address,
    },
    /// `cp.async.bulk.tensor` out of shared memory, in the thread's open bulk group.
    TensorStore {
        map: Register,
        at: Vec<Source>,
        from: Address,
    },
    /// `cp.async.bulk.prefetch.tensor`: a hint.
    TensorPrefetch {
        map: Register,
        at: Vec<Source>,
    },
    /// `prefetch.tensormap`: a hint.
    TensorMapPrefetch {
        map: Register,
    },
    /// `cp.async.bulk` into shared memory. The addresses and the size are multiples of 16.
    BulkLoad {
        to: Address,
        from: Address,
        bytes: u32,
        barrier: Address,
    },
    /// `cp.async.bulk` out of shared memory or, if `add`, `cp.reduce.async.bulk.add.f32`; in the open bulk group.
    BulkStore {
        to: Address,
        from: Address,
        bytes: u32,
        add: bool,
    },
    /// `cp.async.bulk.commit_group`
    BulkCommit,
    /// `cp.async.bulk.wait_group 0`, with `.read` if `sources_only`.
    BulkWait {
        sources_only: bool,
    },

    /// `mma.sync.aligned.m16n8k16.row.col.f32`, or `m16n8k8` if `a` has two registers and `b` one. It adds to `sum`.
    Mma {
        ty: Half,
        sum: [Register; 4],
        a: Vec<Register>,
        b: Vec<Register>,
    },
    /// `wgmma.mma_async.sync.aligned.m64nNk16.f32`, where N is twice the number of accumulator registers.
    /// `b` is a matrix descriptor, K-major unless `b_transposed`. Without `accumulate` the accumulator is not read.
    Wgmma {
        ty: Half,
        accumulator: Vec<Register>,
        a: Lhs,
        b: Register,
        b_transposed: bool,
        accumulate: Source,
    },
    /// `wgmma.fence`
    WgmmaFence,
    /// `wgmma.commit_group`
    WgmmaCommit,
    /// `wgmma.wait_group`
    WgmmaWait {
        pending: u32,
    },

    /// `setmaxnreg.inc` or `.dec`
    SetRegisters {
        count: u32,
        increase: bool,
    },
    /// `griddepcontrol.wait`
    AwaitEarlierGrids,
    /// `griddepcontrol.launch_dependents`
    AdmitLaterGrids,
}

/// Structured control flow. Lanes may diverge, and meet again after each `If` and `Loop`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Statement {
    Op(Op),
    /// `rare` asks for `then` to be placed out of line.
    If {
        condition: Register,
        then: Vec<Statement>,
        otherwise: Vec<Statement>,
        rare: bool,
    },
    /// Repeats until a `Break`.
    Loop(Vec<Statement>),
    /// Leaves the innermost loop in the lanes where the condition holds.
    Break(Register),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parameter {
    Scalar(Type),
    TensorMap,
}

/// A whole kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kernel {
    pub name: String,
    /// Threads in a CTA: a multiple of 32.
    pub threads: u32,
    /// CTAs that must fit on a multiprocessor together, which limits their registers.
    pub residents: u32,
    /// Dynamic shared memory of a CTA.
    pub shared_bytes: u32,
    pub parameters: Vec<Parameter>,
    pub registers: Vec<Type>,
    pub body: Vec<Statement>,
}
