//! Turns a caller's arguments into a [`Problem`], or says what is wrong with them.

use crate::DType::{BF16, Bool, F16, F32, F64, I32, I64};
use crate::Operand::{
    Bias, CuSeqlensK, CuSeqlensQ, DBias, DK, DLse, DOut, DQ, DV, K, KStart, Lse, Mask, Out, PageIndptr, PageTable, Q,
    Qv, Seed, SequsedK, SequsedQ, Stats, Status, V,
};
use crate::ensure;
use crate::{
    Capacity, DType, Dropout, Error, Operand, Operands, Options, Pass, Problem, Result, ScoreProgram, Sequences,
    Storage, TensorSpec, View, Visibility,
};

impl Problem {
    /// Checks a call's options and tensors against each other. [`Problem::check_lengths`] checks the lengths' values.
    pub fn new(options: &Options, specs: &Operands<TensorSpec>) -> Result<Self> {
        for operand in [Q, K, V, Out] {
            ensure!(specs.get(operand).is_some(), "{} is missing; q, k, v and out are required", operand.name());
        }
        let call = Call { options, specs, pass: Pass::of(specs) };
        if call.pass == Pass::Backward {
            call.check_backward_operands()?;
        }
        call.check_dtypes()?;

        let mut views = Operands::default();
        for (operand, spec) in specs.iter() {
            views.set(operand, call.view(operand, spec)?);
        }
        call.check_inputs_agree(&views)?;

        let queries =
            Sequences { storage: call.query_storage()?, skipped: None, used: call.given(SequsedQ), paged: false };
        let keys = call.keys(&views)?;
        let width = views[Q].shape[3] + views.get(Qv).map_or(0, |qv| qv.shape[3]);
        let problem = Self {
            pass: call.pass,
            batch: call.batch(&views, keys)?,
            queries,
            keys,
            visibility: Visibility { causal: options.causal, align: options.align },
            scale: scale(options.scale, width)?,
            score: ScoreProgram::new(specs.get(Bias).is_some(), specs.get(Mask).is_some()),
            dropout: call.dropout()?,
            deterministic: options.deterministic,
            batch_invariant: options.batch_invariant,
            v_in_k: options.v_in_k,
            views,
        };
        call.check_derived_shapes()?;
        call.check_outputs(&problem.views)?;
        [Mask, Bias].into_iter().try_for_each(|operand| call.check_broadcast(operand, &problem))?;
        Ok(problem)
    }
}

struct Call<'a> {
    options: &'a Options,
    specs: &'a Operands<TensorSpec>,
    pass: Pass,
}

impl Call<'_> {
    fn given(&self, operand: Operand) -> Option<Operand> {
        self.specs.get(operand).map(|_| operand)
    }

    fn shape(&self, operand: Operand) -> &[usize] {
        self.specs[operand].shape()
    }

    fn is_flat(&self, operand: Operand) -> bool {
        self.shape(operand).len() == 3
    }

    /// Shows how q, k or v was read, since the wrong layout is the usual cause of a mismatch.
    fn describe(&self, operand: Operand) -> String {
        let axes = match self.is_flat(operand) {
            true => "[tokens, H, D]",
            false if matches!(operand, K | V) && self.given(PageTable).is_some() => self.options.layout.paged_axes(),
            false => self.options.layout.axes(),
        };
        format!("{} has shape {:?}, read as {axes}", operand.name(), self.shape(operand))
    }

    fn check_backward_operands(&self) -> Result<()> {
        let has = |operand| self.given(operand).is_some();
        ensure!(!has(PageTable), "page_table was given with gradients, but paged caches have no backward pass");
        ensure!(!has(Status), "status was given with gradients, but only a forward pass reports one");
        if has(Qv) {
            return Err(Error::Unsupported("qv has no backward pass; join it to q, and v to k, instead".into()));
        }
        ensure!(has(DOut), "dout is missing; a call with gradients needs it, if only as zeros");
        ensure!(has(Stats) || has(Lse), "stats is missing; backward needs forward's stats or, failing that, its lse");
        ensure!(has(Bias) || !has(DBias), "dbias was asked for, but the call has no bias");
        Ok(())
    }

    fn dropout(&self) -> Result<Option<Dropout>> {
        let probability = self.options.dropout;
        ensure!((0.0..=1.0).contains(&probability), "dropout is {probability}, but must be from 0 to 1");
        ensure!(
            probability == 0.0 || self.given(Seed).is_some(),
            "seed is missing; dropout of {probability} needs one int64, the same in both passes"
        );
        Ok(Dropout::new(probability))
    }

    fn check_dtypes(&self) -> Result<()> {
        let input = self.specs[Q].dtype();
        for (operand, spec) in self.specs.iter() {
            let (accepted, wording): (&[DType], _) = match operand {
                Q => (&[F16, BF16, F32], "float16, bfloat16 or float32"),
                K | V | Qv => (&[input], "the same as q's"),
                Out | DOut | DQ | DK | DV => (&[input, F32], "float32 or the same as q's"),
                DBias => (&[self.specs[Bias].dtype(), F32], "float32 or the same as bias's"),
                Lse | Stats | DLse => (&[F32], "float32"),
                Seed | Status => (&[I64], "int64"),
                Mask => (&[Bool], "bool (pass values to add to the scores as bias)"),
                Bias => (&[F16, BF16, F32, F64], "a float type (pass booleans as mask)"),
                CuSeqlensQ | CuSeqlensK | SequsedQ | SequsedK | KStart | PageTable | PageIndptr => {
                    (&[I32, I64], "int32 or int64")
                }
            };
            ensure!(
                accepted.contains(&spec.dtype()),
                "{} has dtype {}, but it must be {wording}{}",
                operand.name(),
                spec.dtype(),
                if wording.contains("the same as") { format!(", {}", accepted[0]) } else { String::new() }
            );
        }
        Ok(())
    }

    fn view(&self, operand: Operand, spec: &TensorSpec) -> Result<View> {
        let shape = spec.shape();
        match operand {
            Q | Qv | K | V | Out | DOut | DQ | DK | DV => self.options.layout.view(operand, spec),
            Lse | DLse => Ok(spec.view([3, 2, 1, usize::MAX].map(|back| shape.len().checked_sub(back)))),
            Mask | Bias | DBias | Stats | PageTable => Ok(spec.broadcast_view()),
            Seed | Status => {
                ensure!(spec.elements() == 1, "{operand} has shape {shape:?}, but must have exactly one element");
                Ok(spec.broadcast_view())
            }
            CuSeqlensQ | CuSeqlensK | SequsedQ | SequsedK | KStart | PageIndptr => {
                ensure!(shape.len() == 1, "{} has shape {shape:?}, but must have one axis", operand.name());
                Ok(spec.broadcast_view())
            }
        }
    }

    fn check_inputs_agree(&self, views: &Operands<View>) -> Result<()> {
        let (q, k, v) = (views[Q].shape, views[K].shape, views[V].shape);
        let both = |a, b| format!("{}, and {}", self.describe(a), self.describe(b));
        ensure!(
            self.is_flat(K) == self.is_flat(V) && k[..3] == v[..3],
            "k and v may differ only in their last axis, but {}",
            both(K, V)
        );
        ensure!(q[3] == k[3], "q and k must have the same head width D, but {}", both(Q, K));
        ensure!(q[1].is_multiple_of(k[1]), "k's {} heads must divide q's {}: {}", k[1], q[1], both(Q, K));
        if self.options.v_in_k {
            ensure!(
                v[3] <= k[3] && (0..4).all(|axis| v[axis] < 2 || views[V].strides[axis] == views[K].strides[axis]),
                "v_in_k is set, so v must be the first columns of k, but k is {} and v is {}",
                self.specs[K],
                self.specs[V]
            );
        }
        Ok(())
    }

    fn query_storage(&self) -> Result<Storage> {
        let packed = self.packed_storage(Q, CuSeqlensQ)?;
        ensure!(
            packed.is_some() || !self.is_flat(Q),
            "{}, which needs cu_seqlens_q; without it q must be {}",
            self.describe(Q),
            self.options.layout.axes()
        );
        Ok(packed.unwrap_or(Storage::Batched))
    }

    fn keys(&self, views: &Operands<View>) -> Result<Sequences> {
        let paged = self.given(PageTable).is_some();
        ensure!(
            paged || self.given(PageIndptr).is_none(),
            "page_indptr was given without the page_table that it divides"
        );
        let storage = if paged { self.page_storage(views)? } else { self.key_storage()? };
        Ok(Sequences { storage, skipped: self.given(KStart), used: self.given(SequsedK), paged })
    }

    fn page_storage(&self, views: &Operands<View>) -> Result<Storage> {
        let ([pages, _, page, _], table) = (views[K].shape, self.shape(PageTable));
        ensure!(
            !self.is_flat(K) && pages > 0 && page > 0,
            "{}, but with page_table it must be {}, with at least one page of at least one slot",
            self.describe(K),
            self.options.layout.paged_axes()
        );
        ensure!(
            self.given(CuSeqlensK).is_none(),
            "cu_seqlens_k was given with page_table; the lengths of paged sequences go in seqused_k"
        );
        let boundaries = self.specs.get(PageIndptr);
        ensure!(
            table.len() == if boundaries.is_some() { 1 } else { 2 },
            "page_table has shape {table:?}, but must be [B, pages], or have one axis and come with page_indptr"
        );
        let slots = Capacity::of(views, K).entries as u64 * page as u64;
        ensure!(
            slots <= Problem::MAX_AXIS as u64,
            "page_table has shape {table:?}, which with pages of {page} lists {slots} slots; at most 2^30 are accepted"
        );
        ensure!(
            boundaries.is_none_or(|spec| spec.elements() > 0),
            "page_indptr is empty, but needs one entry more than there are sequences"
        );
        Ok(boundaries.map_or(Storage::Batched, |_| Storage::Packed(PageIndptr)))
    }

    fn key_storage(&self) -> Result<Storage> {
        match self.packed_storage(K, CuSeqlensK)? {
            Some(packed) => Ok(packed),
            None if self.is_flat(K) => {
                ensure!(
                    self.given(KStart).and(self.given(SequsedK)).is_some(),
                    "{}, which needs cu_seqlens_k, or both k_start and seqused_k; without them k must be {}",
                    self.describe(K),
                    self.options.layout.axes()
                );
                Ok(Storage::Pooled)
            }
            None => Ok(Storage::Batched),
        }
    }

    fn packed_storage(&self, tensor: Operand, boundaries: Operand) -> Result<Option<Storage>> {
        let Some(spec) = self.specs.get(boundaries) else { return Ok(None) };
        let name = boundaries.name();
        ensure!(self.is_flat(tensor), "{}, but with {name} it must be [tokens, H, D]", self.describe(tensor));
        ensure!(spec.elements() > 0, "{name} is empty, but needs one entry more than there are sequences");
        Ok(Some(Storage::Packed(boundaries)))
    }

    /// The number of sequences, on which every operand that implies one must agree.
    fn batch(&self, views: &Operands<View>, keys: Sequences) -> Result<usize> {
        let source = self.given(CuSeqlensQ).unwrap_or(Q);
        let count = |operand| match operand {
            Q | K => views[operand].shape[0],
            PageTable => views[operand].shape[2],
            CuSeqlensQ | CuSeqlensK | PageIndptr => views[operand].shape[3] - 1,
            _ => views[operand].shape[3],
        };
        let claim = |operand: Operand| {
            format!("{} (shape {:?}) describes {} sequences", operand.name(), self.shape(operand), count(operand))
        };
        let lengths = [CuSeqlensK, PageIndptr, SequsedQ, SequsedK, KStart].map(|operand| self.given(operand));
        let batched = (keys.storage == Storage::Batched).then_some(if keys.paged { PageTable } else { K });
        for operand in batched.into_iter().chain(lengths.into_iter().flatten()) {
            ensure!(count(operand) == count(source), "batch sizes differ: {}, but {}", claim(source), claim(operand));
        }
        Ok(count(source))
    }

    /// Checks the shapes that follow from those of the inputs.
    fn check_derived_shapes(&self) -> Result<()> {
        let (q, v) = (&self.specs[Q], &self.specs[V]);
        for (operand, spec) in self.specs.iter() {
            let expected = match operand.primal().unwrap_or(operand) {
                Out | Qv => self.options.out_spec(q, v, F32)?,
                Lse => self.options.lse_spec(q)?,
                Stats => self.options.stats_spec(q)?,
                input => self.specs[input],
            };
            let shape = spec.shape();
            ensure!(shape == expected.shape(), "{operand} has shape {shape:?}, but must be {:?}", expected.shape());
        }
        Ok(())
    }

    fn check_outputs(&self, views: &Operands<View>) -> Result<()> {
        for &operand in self.pass.outputs() {
            let Some(spec) = self.specs.get(operand) else { continue };
            let (name, shape) = (operand.name(), spec.shape());
            ensure!(
                !views[operand].may_overlap_itself(),
                "{name} has shape {shape:?} and strides {:?}, so it may overlap itself; each element needs its own memory",
                spec.strides()
            );
        }
        Ok(())
    }

    fn check_broadcast(&self, operand: Operand, problem: &Problem) -> Result<()> {
        let Some(view) = problem.views.get(operand) else { return Ok(()) };
        let target = [problem.batch, problem.heads(), problem.query_slots(), problem.key_slots()];
        // The longest packed or paged sequence is known only from the lengths' values.
        let open = [false, false, self.is_flat(Q), self.is_flat(K) || problem.keys.paged];
        let fits = |axis: usize| match view.shape[axis] {
            1.. if open[axis] => true,
            size => size == 1 || size == target[axis],
        };
        let wanted = |axis: usize| if open[axis] { "longest".to_owned() } else { target[axis].to_string() };
        ensure!(
            (0..4).all(fits),
            "{} has shape {:?}, which does not broadcast to [B, Hq, Sq, Sk] = [{}]",
            operand.name(),
            self.shape(operand),
            [0, 1, 2, 3].map(wanted).join(", ")
        );
        Ok(())
    }
}

fn scale(given: Option<f64>, width: usize) -> Result<f64> {
    let scale = given.unwrap_or_else(|| (width.max(1) as f64).sqrt().recip());
    ensure!((scale as f32).is_finite(), "scale is {scale:e}, but must be finite as a float32");
    Ok(scale)
}
