//! Reads problems and tilings.
//!
//! A tiling is letters with numbers: `c` consumers, `n` keys in a block, `w` keys in a narrow block, `s` stages, `q`
//! query slots, `b` table stages, `p` staged panels, `z` swizzle bytes, `r` residents, `h` most packing, and `k` CTAs in a cluster or
//! `g` rounds of pieces in the workspace; and the flags `t` (turns), `o` (overlap) and `e` (eager).
//!
//! A decoding is `d` warps, `n` keys, `r` residents, and `k` CTAs in a cluster or `g` runs. `!` is the planner's choice.

use rapt_core::{DType, Layout, Operand, Operands, Options, Problem, TensorSpec};
use rapt_cuda::{Decoding, Gpu, Prepared, Sharing, Split, Swizzle, Tiling};

use crate::{Result, functions};

#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub dtype: DType,
    causal: bool,
    layout: String,
    /// The queries and keys of each sequence.
    lengths: Vec<[usize; 2]>,
    heads: [usize; 2],
    width: usize,
    extras: Vec<String>,
    pub tilings: Vec<(String, Choice)>,
}

/// How a problem is to run.
#[derive(Clone, Copy)]
pub enum Choice {
    Planned,
    Tiled(Tiling),
    Decoded(Decoding),
}

impl Choice {
    pub fn prepare(self, gpu: &Gpu, problem: &Problem) -> rapt_core::Result<Prepared> {
        match self {
            Self::Planned => Prepared::new(gpu, problem),
            Self::Tiled(tiling) => Prepared::with_tiling(gpu, problem, tiling),
            Self::Decoded(decoding) => Prepared::with_decoding(gpu, problem, decoding),
        }
    }

    pub fn tiling(self) -> Option<Tiling> {
        if let Self::Tiled(tiling) = self { Some(tiling) } else { None }
    }
}

impl Case {
    pub fn parse(line: &str) -> Result<Self> {
        let (name, tilings) = line.split_once(':').unwrap_or((line, "*"));
        let words: Vec<_> = name.split_whitespace().collect();
        let Some((&[dtype, mask, layout, batch, lengths, heads, kv_heads, width], extras)) = words.split_first_chunk()
        else {
            return Err(format!("a problem is at least eight words, not {name:?}").into());
        };
        let mut case = Self {
            name: name.trim().into(),
            dtype: if dtype == "bf16" { DType::BF16 } else { DType::F16 },
            causal: mask == "causal",
            layout: layout.into(),
            lengths: sequences(lengths)?.repeat(batch.parse()?),
            heads: [heads.parse()?, kv_heads.parse()?],
            width: width.parse()?,
            extras: extras.iter().map(|&word| word.into()).collect(),
            tilings: Vec::new(),
        };
        if case.has("uneven") {
            let mut random = fastrand::Rng::with_seed(0);
            case.lengths[1..].iter_mut().for_each(|[_, keys]| *keys = random.usize(*keys / 4..=*keys));
        }
        for word in tilings.split_whitespace() {
            if word == "!" || word.starts_with('d') {
                let choice = if word == "!" { Choice::Planned } else { Choice::Decoded(decoding(word)?) };
                case.tilings.push((word.into(), choice));
                continue;
            }
            let found = if word == "*" { rapt_cuda::tilings(&case.problem()?)? } else { vec![tiling(word)?] };
            case.tilings.extend(found.into_iter().map(|tiling| (spell(tiling), Choice::Tiled(tiling))));
        }
        Ok(case)
    }

    /// What decides the kernel's code.
    pub fn structure(&self) -> String {
        let storage = if self.is_packed() { "packed" } else { "dense" };
        let base = format!("{}-{}-{storage}-{}", self.dtype, if self.causal { "causal" } else { "full" }, self.width);
        self.extras.iter().fold(base, |name, extra| name + "-" + extra)
    }

    /// A problem of the same structure whose reference is quick.
    pub fn small(&self) -> Self {
        let [queries, keys] = self.lengths[0].map(|length| length.min(1000) % 500 + 3);
        let lengths = match self.is_packed() {
            true => vec![[133, 333], [0, 0], [1, 2500], [3, 129], [1, 1]],
            false if self.has("uneven") => vec![[queries, keys + 2500], [queries, keys]],
            false => vec![[queries, keys + 300]; 2],
        };
        let group = (self.heads[0] / self.heads[1]).min(6);
        Self { name: self.structure(), lengths, heads: [2 * group, 2], ..self.clone() }
    }

    pub fn problem(&self) -> Result<Problem> {
        let layout = if self.layout == "bhsd" { Layout::Bhsd } else { Layout::Bshd };
        let (v_in_k, batch_invariant) = (self.has("latent"), self.has("invariant"));
        let (window, chunk) = ((self.number("left"), self.number("right")), self.number("chunk"));
        let softcap = self.number("cap").map(|cap| cap as f64);
        let options = Options {
            layout,
            causal: self.causal,
            window,
            chunk,
            softcap,
            v_in_k,
            batch_invariant,
            ..Options::default()
        };
        let (batch, v_width) = (self.lengths.len(), self.number("v").unwrap_or(self.width));
        let shape = |side: usize, width| match (self.number("page").filter(|_| side == 1), layout) {
            (None, _) if self.is_packed() => vec![self.boundaries(side)[batch] as usize, self.heads[side], width],
            (page, layout) => {
                let (entries, tokens) = page.map_or((batch, self.longest(side)), |page| (batch * self.pages(), page));
                let mut shape = vec![entries, tokens, self.heads[side], width];
                shape[1..3].rotate_left(usize::from(layout == Layout::Bhsd));
                shape
            }
        };
        let mut specs = Operands::default();
        let mut add = |operand, dtype, shape: &[usize]| {
            TensorSpec::contiguous(operand, dtype, shape).map(|spec| specs.set(operand, spec))
        };
        add(Operand::Q, self.dtype, &shape(0, self.width))?;
        add(Operand::K, self.dtype, &shape(1, self.width))?;
        add(Operand::V, self.dtype, &shape(1, v_width))?;
        add(Operand::Out, self.dtype, &shape(0, v_width))?;
        if self.has("qv") {
            add(Operand::Qv, self.dtype, &shape(0, v_width))?;
        }
        let (heads, queries, keys) = (self.heads[0], self.longest(0), self.longest(1));
        let extras = [
            ("mask", Operand::Mask, DType::Bool, &[queries, keys][..]),
            ("masks", Operand::Mask, DType::Bool, &[batch, 1, queries, keys]),
            ("bias", Operand::Bias, self.dtype, &[heads, queries, keys]),
            ("biases", Operand::Bias, self.dtype, &[batch, heads, queries, keys]),
            ("alibi", Operand::AlibiSlopes, DType::F32, &[heads]),
            ("sinks", Operand::Sinks, self.dtype, &[heads]),
            ("relative", Operand::Table0, self.dtype, &[heads, queries + keys]),
        ];
        for (_, operand, dtype, shape) in extras.into_iter().filter(|(name, ..)| self.has(name)) {
            add(operand, dtype, shape)?;
        }
        for (operand, entries) in self.tables().into_iter().filter(|(operand, _)| *operand != Operand::AlibiSlopes) {
            let shape = if operand == Operand::PageTable { vec![batch, self.pages()] } else { vec![entries.len()] };
            add(operand, DType::I32, &shape)?;
        }
        if self.has("aligned") {
            let pitch = keys.next_multiple_of(8) as isize;
            let strides = [(heads * queries) as isize * pitch, queries as isize * pitch, pitch, 1];
            let shape = specs[Operand::Bias].shape();
            specs.set(
                Operand::Bias,
                TensorSpec::new(Operand::Bias, self.dtype, shape, &strides[4 - shape.len()..], true)?,
            );
        }
        if v_in_k {
            let v = TensorSpec::new(Operand::V, self.dtype, &shape(1, v_width), specs[Operand::K].strides(), true)?;
            specs.set(Operand::V, v);
        }
        specs.set(Operand::Lse, options.lse_spec(&specs[Operand::Q])?);
        Ok(Problem::with_functions(&options, &functions::named(&self.extras), &specs)?)
    }

    /// The bits of the inputs that are not random.
    pub fn tables(&self) -> Vec<(Operand, Vec<i32>)> {
        let is_paged = self.number("page").is_some();
        let mut pages: Vec<i32> = (0..(self.lengths.len() * self.pages()) as i32).collect();
        fastrand::Rng::with_seed(0).shuffle(&mut pages);
        let used = self.lengths.iter().map(|&[_, keys]| keys as i32).collect();
        let tables = [
            (self.is_packed(), Operand::CuSeqlensQ, self.boundaries(0)),
            (self.is_packed() && !is_paged, Operand::CuSeqlensK, self.boundaries(1)),
            (is_paged || self.has("uneven"), Operand::SequsedK, used),
            (is_paged, Operand::PageTable, pages),
            (self.has("alibi"), Operand::AlibiSlopes, functions::slopes(self.heads[0])),
            (self.has("document"), Operand::Table1, functions::documents(self.longest(1))),
        ];
        tables.into_iter().filter(|(is_given, ..)| *is_given).map(|(_, operand, values)| (operand, values)).collect()
    }

    fn boundaries(&self, side: usize) -> Vec<i32> {
        let sum = |count| self.lengths[..count].iter().map(|lengths: &[usize; 2]| lengths[side] as i32).sum();
        (0..=self.lengths.len()).map(sum).collect()
    }

    fn longest(&self, side: usize) -> usize {
        self.lengths.iter().map(|lengths| lengths[side]).max().unwrap_or(0)
    }

    /// Of each sequence.
    fn pages(&self) -> usize {
        self.number("page").map_or(0, |page| self.longest(1).div_ceil(page))
    }

    fn is_packed(&self) -> bool {
        self.layout == "packed"
    }

    fn has(&self, extra: &str) -> bool {
        self.extras.iter().any(|word| word == extra)
    }

    fn number(&self, extra: &str) -> Option<usize> {
        self.extras.iter().find_map(|word| word.strip_prefix(extra)?.parse().ok())
    }
}

/// Reads a list such as `512,60*1x4096`.
fn sequences(text: &str) -> Result<Vec<[usize; 2]>> {
    let mut sequences = Vec::new();
    for item in text.split(',') {
        let (count, lengths) = item.split_once('*').unwrap_or(("1", item));
        let (queries, keys) = lengths.split_once('x').unwrap_or((lengths, lengths));
        sequences.extend(vec![[queries.parse()?, keys.parse()?]; count.parse()?]);
    }
    Ok(sequences)
}

/// The number after a letter.
fn number(word: &str, letter: char, default: u32) -> Result<u32> {
    let digits = word.split_once(letter).map(|(_, rest)| rest.split(char::is_alphabetic).next().unwrap_or_default());
    Ok(digits.map_or(Ok(default), str::parse)?)
}

fn decoding(word: &str) -> Result<Decoding> {
    let number = |letter, default| number(word, letter, default);
    let sharing = if word.contains('g') { Sharing::Runs(number('g', 1)?) } else { Sharing::Cluster(number('k', 1)?) };
    Ok(Decoding { warps: number('d', 8)?, block_keys: number('n', 16)?, residents: number('r', 1)?, sharing })
}

fn tiling(word: &str) -> Result<Tiling> {
    let number = |letter, default| number(word, letter, default);
    Ok(Tiling {
        consumers: number('c', 2)?,
        block_keys: number('n', 128)?,
        narrow_keys: number('w', 0)?,
        stages: number('s', 2)?,
        q_slots: number('q', 1)?,
        table_stages: number('b', 0)?,
        is_eager: word.contains('e'),
        takes_turns: word.contains('t'),
        overlap: word.contains('o'),
        staged_panels: number('p', 16)?,
        swizzle: match number('z', 128)? {
            32 => Swizzle::B32,
            64 => Swizzle::B64,
            _ => Swizzle::B128,
        },
        residents: number('r', 1)?,
        most_packing: number('h', Tiling::ANY_PACKING)?,
        split: match (word.contains('k'), word.contains('g')) {
            (true, _) => Split::Cluster(number('k', 1)?),
            (_, true) => Split::Workspace(number('g', 0)?),
            _ => Split::Never,
        },
    })
}

fn spell(tiling: Tiling) -> String {
    let Tiling { consumers, block_keys, narrow_keys, stages, q_slots, staged_panels, swizzle, residents, .. } = tiling;
    let flags = [(tiling.takes_turns, 't'), (tiling.overlap, 'o'), (tiling.is_eager, 'e')];
    let flags: String = flags.into_iter().filter_map(|(is_set, letter)| is_set.then_some(letter)).collect();
    let split = match tiling.split {
        Split::Never => String::new(),
        Split::Cluster(size) => format!("k{size}"),
        Split::Workspace(rounds) => format!("g{rounds}"),
    };
    let packing =
        if tiling.most_packing < Tiling::ANY_PACKING { format!("h{}", tiling.most_packing) } else { String::new() };
    let buffers = format!("s{stages}q{q_slots}b{}p{staged_panels}z{}", tiling.table_stages, swizzle as u32);
    format!("c{consumers}n{block_keys}w{narrow_keys}{buffers}{flags}{packing}r{residents}{split}")
}
