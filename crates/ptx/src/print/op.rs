//! The text of one instruction.

use super::Printer;
use crate::Target;
use crate::ir::*;

/// The untyped name of a type's size.
pub(super) fn bits(ty: Type) -> &'static str {
    match ty {
        Type::Pred => "pred",
        Type::U32 | Type::S32 | Type::F32 => "b32",
        Type::U64 | Type::S64 => "b64",
    }
}

/// For the enums whose variants are named as PTX names them.
fn word(variant: impl std::fmt::Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    format!("{{{}}}", items.into_iter().collect::<Vec<_>>().join(", "))
}

fn unary(op: Unary, ty: Type) -> String {
    match op {
        Unary::Move => format!("mov.{}", word(ty)),
        Unary::Not => format!("not.{}", bits(ty)),
        Unary::Neg | Unary::Abs => format!("{}.{}", word(op), word(ty)),
        Unary::Exp2 => "ex2.approx.ftz.f32".into(),
        Unary::Log2 => "lg2.approx.ftz.f32".into(),
        Unary::Recip => "rcp.approx.ftz.f32".into(),
        Unary::Sqrt => "sqrt.approx.f32".into(),
        Unary::Floor => "cvt.rmi.f32.f32".into(),
        Unary::CountOnes => "popc.b32".into(),
    }
}

fn binary(op: Binary, ty: Type) -> String {
    match (op, ty) {
        // Naming the rounding keeps the assembler from fusing, so that equal code gives equal bits.
        (Binary::Add | Binary::Sub | Binary::Mul, Type::F32) => format!("{}.rn.f32", word(op)),
        (Binary::Div, Type::F32) => "div.full.f32".into(),
        (Binary::Mul, _) => format!("mul.lo.{}", word(ty)),
        (Binary::MulHalves, _) => "mul.rn.f16x2".into(),
        (Binary::MulHigh, _) => format!("mul.hi.{}", word(ty)),
        (Binary::And | Binary::Or | Binary::Xor | Binary::Shl, _) => format!("{}.{}", word(op), bits(ty)),
        _ => format!("{}.{}", word(op), word(ty)),
    }
}

fn memory_suffix(space: Space, bytes: u32, count: usize) -> String {
    let vector = if count > 1 { format!(".v{count}") } else { String::new() };
    format!("{}{vector}.u{}", word(space), 8 * bytes)
}

impl Printer<'_> {
    fn source(&self, source: Source, ty: Type) -> String {
        match (source, ty) {
            (Source::Register(register), _) => self.name(register),
            (Source::Constant(bits), Type::F32) => format!("0f{bits:08X}"),
            (Source::Constant(bits), Type::S32) => (bits as i32).to_string(),
            (Source::Constant(bits), Type::S64) => (bits as i64).to_string(),
            (Source::Constant(bits), _) => bits.to_string(),
        }
    }

    fn address(&self, address: Address) -> String {
        format!("[{}+{}]", self.name(address.base), address.offset)
    }

    pub(super) fn op(&mut self, op: &Op) -> String {
        let retry =
            matches!(op, Op::BarrierWait { .. } | Op::CounterWait { .. }).then(|| self.label()).unwrap_or_default();
        let reg = |register: &Register| self.name(*register);
        let regs = |registers: &[Register]| list(registers.iter().map(reg));
        let typed = |source: &Source, ty: &Type| self.source(*source, *ty);
        let int = |source: &Source| typed(source, &Type::S32);
        let float = |source: &Source| typed(source, &Type::F32);
        let at = |address: &Address| self.address(*address);
        let tensor = |map: &Register, at: &[Source]| format!("[{}, {}]", reg(map), list(at.iter().map(int)));
        let (proxy_fence, poll) = match self.target {
            Target::Sm80 => ("", "test_wait"),
            Target::Sm90 | Target::Sm90a => (" fence.proxy.async.global;", "try_wait"),
        };
        match op {
            Op::Special { dst, which } => {
                let name = match which {
                    Special::Thread => "%tid.x",
                    Special::Cta => "%ctaid.x",
                    Special::CtaCount => "%nctaid.x",
                    Special::SharedBase => "shared",
                };
                format!("mov.u32 {}, {name};", reg(dst))
            }
            Op::Parameter { dst, index } => match self.kernel.parameters[*index] {
                Parameter::Scalar(ty) => format!("ld.param.{} {}, [arg{index}];", bits(ty), reg(dst)),
                Parameter::TensorMap => format!("mov.u64 {0}, arg{index}; cvta.param.u64 {0}, {0};", reg(dst)),
            },
            Op::Unary { op, ty, dst, a } => format!("{} {}, {};", unary(*op, *ty), reg(dst), typed(a, ty)),
            Op::Binary { op, ty, dst, a, b } => {
                format!("{} {}, {}, {};", binary(*op, *ty), reg(dst), typed(a, ty), typed(b, ty))
            }
            Op::MulWide { low, high, a, b } => {
                let [a, b] = [a, b].map(|factor| typed(factor, &Type::U32));
                format!("{{ .reg .b64 wide; mul.wide.u32 wide, {a}, {b}; mov.b64 {}, wide; }}", regs(&[*low, *high]))
            }
            Op::Fma { dst, a, b, c } => format!("fma.rn.f32 {}, {}, {}, {};", reg(dst), float(a), float(b), float(c)),
            Op::Compare { how, ty, dst, a, b } => {
                format!("setp.{}.{} {}, {}, {};", word(how), word(ty), reg(dst), typed(a, ty), typed(b, ty))
            }
            Op::Select { ty, dst, condition, yes, no } => {
                format!("selp.{} {}, {}, {}, {};", word(ty), reg(dst), typed(yes, ty), typed(no, ty), reg(condition))
            }
            Op::Convert { how, dst, a } => {
                let (dst, a) = (reg(dst), int(a));
                match how {
                    Conversion::Integer { to, from } => format!("cvt.{}.{} {dst}, {a};", word(to), word(from)),
                    Conversion::Widen { from: Half::BF16, high: false } => format!("shl.b32 {dst}, {a}, 16;"),
                    Conversion::Widen { from: Half::BF16, high: true } => format!("and.b32 {dst}, {a}, 0xFFFF0000;"),
                    Conversion::Widen { from: Half::F16, high } => {
                        format!("{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, {a}; cvt.f32.f16 {dst}, h{}; }}", *high as u8)
                    }
                    Conversion::IntToFloat => format!("cvt.rn.f32.s32 {dst}, {a};"),
                    Conversion::FloatToInt => format!("cvt.rzi.s32.f32 {dst}, {a};"),
                    Conversion::WidenDouble => format!("cvt.f64.f32 {dst}, {a};"),
                    Conversion::NarrowDouble => format!("cvt.rn.f32.f64 {dst}, {a};"),
                }
            }
            Op::Pack { to, dst, low, high } => {
                format!("cvt.rn.{}x2.f32 {}, {}, {};", word(to), reg(dst), float(high), float(low))
            }
            Op::Join { dst, low, high } => format!("mov.b64 {}, {{{}, {}}};", reg(dst), int(low), int(high)),

            Op::Load { space, bytes, dst, from } => {
                format!("ld.{} {}, {};", memory_suffix(*space, *bytes, dst.len()), regs(dst), at(from))
            }
            Op::Store { space, bytes, to, values } => {
                let suffix = memory_suffix(*space, *bytes, values.len());
                format!("st.{suffix} {}, {};", at(to), list(values.iter().map(int)))
            }
            Op::AtomicAdd { dst, at: address, value } => {
                format!("atom.relaxed.gpu.global.add.u32 {}, {}, {};", reg(dst), at(address), int(value))
            }
            Op::AtomicStore { at: address, value } => {
                format!("st.relaxed.gpu.global.b64 {}, {};", at(address), reg(value))
            }
            Op::WideAdd { at: address, value } => {
                format!("red.relaxed.gpu.global.add.u64 {}, {};", at(address), reg(value))
            }
            Op::FloatAdd { at: address, value } => {
                format!("red.relaxed.gpu.global.add.f32 {}, {};", at(address), float(value))
            }
            Op::CounterWait { at: address, least } => format!(
                "{{ .reg .b32 count; .reg .pred short; {retry}: ld.acquire.gpu.global.u32 count, {}; \
                 setp.lt.u32 short, count, {}; @short bra {retry}; }}{proxy_fence}",
                at(address),
                int(least)
            ),
            Op::CounterRead { dst, at: address } => {
                format!("ld.acquire.gpu.global.u32 {}, {};{proxy_fence}", reg(dst), at(address))
            }
            Op::CounterRaise { at: address } => {
                format!("red.release.gpu.global.add.u32 {}, 1;", at(address))
            }
            Op::StoreMatrix { to, values, transposed } => {
                let turn = if *transposed { ".trans" } else { "" };
                format!("stmatrix.sync.aligned.m8n8.x{}{turn}.shared.b16 {}, {};", values.len(), at(to), regs(values))
            }
            Op::LoadMatrix { dst, from, transposed } => {
                let turn = if *transposed { ".trans" } else { "" };
                format!("ldmatrix.sync.aligned.m8n8.x{}{turn}.shared.b16 {}, {};", dst.len(), regs(dst), at(from))
            }

            Op::Shuffle { mode, dst, value, lane } => {
                let (mode, bound) = match mode {
                    Shuffle::Index => ("idx", 31),
                    Shuffle::Xor => ("bfly", 31),
                    Shuffle::Up => ("up", 0),
                };
                format!("shfl.sync.{mode}.b32 {}, {}, {}, {bound}, -1;", reg(dst), int(value), int(lane))
            }
            Op::Any { dst, condition } => format!("vote.sync.any.pred {}, {}, -1;", reg(dst), reg(condition)),
            Op::Ballot { dst, condition } => format!("vote.sync.ballot.b32 {}, {}, -1;", reg(dst), reg(condition)),
            Op::Elect { dst } => format!("elect.sync _|{}, -1;", reg(dst)),
            Op::SyncWarp => "bar.warp.sync -1;".into(),
            Op::NamedBarrier { id, threads, wait } => {
                format!("bar.{} {}, {threads};", if *wait { "sync" } else { "arrive" }, int(id))
            }
            Op::ClusterArrive => "barrier.cluster.arrive.relaxed;".into(),
            Op::ClusterWait => "barrier.cluster.wait;".into(),

            Op::BarrierInit { at: address, arrivals } => {
                format!("mbarrier.init.shared::cta.b64 {}, {arrivals};", at(address))
            }
            Op::BarrierArrive { at: address, expect_bytes: None } => {
                format!("mbarrier.arrive.shared::cta.b64 _, {};", at(address))
            }
            Op::BarrierArrive { at: address, expect_bytes: Some(bytes) } => {
                format!("mbarrier.arrive.expect_tx.shared::cta.b64 _, {}, {};", at(address), int(bytes))
            }
            Op::BarrierWait { at: address, parity } => format!(
                "{{ .reg .pred done; {retry}: mbarrier.{poll}.parity.shared::cta.b64 done, {}, {}; \
                 @!done bra {retry}; }}",
                at(address),
                int(parity)
            ),
            Op::FenceBarrierInit => "fence.mbarrier_init.release.cluster;".into(),
            Op::FenceAsyncProxy => "fence.proxy.async.shared::cta;".into(),

            Op::MapShared { dst, address, rank } => {
                format!("mapa.shared::cluster.u32 {}, {}, {};", reg(dst), reg(address), int(rank))
            }
            Op::Send { to, values, barrier } => {
                let name = format!("st.async.shared::cluster.mbarrier::complete_tx::bytes.v{}.b32", values.len());
                format!("{name} {}, {}, {};", at(to), list(values.iter().map(int)), at(barrier))
            }

            Op::Copy { size, to, from, read } => {
                // Only whole chunks can pass by the first-level cache.
                let cache = if *size == 16 { "cg" } else { "ca" };
                let portion = match read {
                    Portion::All => String::new(),
                    Portion::First(bytes) => format!(", {}", int(bytes)),
                    Portion::AllUnless(condition) => format!(", {}", reg(condition)),
                };
                format!("cp.async.{cache}.shared.global.L2::128B {}, {}, {size}{portion};", at(to), at(from))
            }
            Op::CopyArrive { at: address } => format!("cp.async.mbarrier.arrive.shared::cta.b64 {};", at(address)),
            Op::CopyWait => "cp.async.wait_all;".into(),
            Op::CopyCommit => "cp.async.commit_group;".into(),
            Op::CopyWaitGroups { pending } => format!("cp.async.wait_group {pending};"),

            Op::TensorLoad { to, map, at: coordinates, barrier } => {
                let name = "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes";
                format!("{name} {}, {}, {};", at(to), tensor(map, coordinates), at(barrier))
            }
            Op::TensorStore { map, at: coordinates, from } => {
                let name = "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group";
                format!("{name} {}, {};", tensor(map, coordinates), at(from))
            }
            Op::TensorPrefetch { map, at } => {
                format!("cp.async.bulk.prefetch.tensor.5d.L2.global {};", tensor(map, at))
            }
            Op::TensorMapPrefetch { map } => format!("prefetch.tensormap [{}];", reg(map)),
            Op::BulkLoad { to, from, bytes, barrier } => {
                let name = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes";
                format!("{name} {}, {}, {bytes}, {};", at(to), at(from), at(barrier))
            }
            Op::BulkStore { to, from, bytes, add } => {
                let (verb, operation) = if *add { ("cp.reduce", ".add.f32") } else { ("cp", "") };
                format!("{verb}.async.bulk.global.shared::cta.bulk_group{operation} {}, {}, {bytes};", at(to), at(from))
            }
            Op::BulkCommit => "cp.async.bulk.commit_group;".into(),
            Op::BulkWait { sources_only } => {
                format!("cp.async.bulk.wait_group{} 0;", if *sources_only { ".read" } else { "" })
            }

            Op::Mma { ty, sum, a, b } => {
                let (depth, ty, sum) = (8 * b.len(), word(ty), regs(sum));
                format!(
                    "mma.sync.aligned.m16n8k{depth}.row.col.f32.{ty}.{ty}.f32 {sum}, {}, {}, {sum};",
                    regs(a),
                    regs(b)
                )
            }
            Op::Wgmma { ty, accumulator, a, b, b_transposed, accumulate } => {
                let (a, a_transposed) = match a {
                    Lhs::Shared { descriptor, transposed } => {
                        (reg(descriptor), if *transposed { "1, " } else { "0, " })
                    }
                    Lhs::Registers(registers) => (regs(registers), ""),
                };
                format!(
                    "wgmma.mma_async.sync.aligned.m64n{}k16.f32.{ty}.{ty} {}, {a}, {}, {}, 1, 1, {a_transposed}{};",
                    2 * accumulator.len(),
                    regs(accumulator),
                    reg(b),
                    int(accumulate),
                    u8::from(*b_transposed),
                    ty = word(ty),
                )
            }
            Op::WgmmaFence => "wgmma.fence.sync.aligned;".into(),
            Op::WgmmaCommit => "wgmma.commit_group.sync.aligned;".into(),
            Op::WgmmaWait { pending } => format!("wgmma.wait_group.sync.aligned {pending};"),

            Op::SetRegisters { count, increase } => {
                format!("setmaxnreg.{}.sync.aligned.u32 {count};", if *increase { "inc" } else { "dec" })
            }
            Op::AwaitEarlierGrids => "griddepcontrol.wait;".into(),
            Op::AdmitLaterGrids => "griddepcontrol.launch_dependents;".into(),
        }
    }
}
