//! The arguments of attention.

use super::{Call, check_dtype, check_shape};
use crate::DType::{BF16, Bool, F16, F32, F64, I32, I64};
use crate::Operand::*;
use crate::{
    DType, Dropout, Error, Function, Functions, Layout, Masking, Operand, Operands, Options, Pass, Problem, Result,
    TensorSpec, View, Visibility,
};
use crate::{ensure, score};

impl Problem {
    /// Checks a call's options and tensors against each other. [`Problem::check_lengths`] checks the lengths' values.
    pub fn new(options: &Options, specs: &Operands<TensorSpec>) -> Result<Self> {
        Self::with_functions(options, &Functions::default(), specs)
    }

    /// [`Problem::new`], for a call that may have a `score_mod` or a `mask_mod`.
    pub fn with_functions(options: &Options, functions: &Functions, specs: &Operands<TensorSpec>) -> Result<Self> {
        for operand in [Q, K, V, Out] {
            ensure!(specs.get(operand).is_some(), "{} is missing; q, k, v and out are required", operand.name());
        }
        let (call, pass) = (Call { options, specs }, Pass::of(specs));
        if pass == Pass::Backward {
            call.check_backward_operands()?;
        }
        call.check_functions(functions)?;
        call.check_dtypes()?;

        let views = call.views()?;
        call.check_inputs_agree(&views)?;

        let (queries, keys) = (call.queries(Q)?, call.keys(&views)?);
        let width = views[Q].shape[3] + views.get(Qv).map_or(0, |qv| qv.shape[3]);
        let Function { program, scalars } = score::compose(options, functions, specs);
        let problem = Self {
            pass,
            batch: call.batch(&views, Q, keys)?,
            queries,
            keys,
            visibility: Visibility { causal: options.causal, align: options.align },
            band: call.band()?,
            scale: scale(options.scale, width)?,
            score: program,
            scalars,
            softcap: options.softcap,
            functions: functions.clone(),
            dropout: call.dropout()?,
            deterministic: options.deterministic,
            batch_invariant: options.batch_invariant,
            v_in_k: options.v_in_k,
            only_maps: false,
            views,
        };
        call.check_score_options(&problem)?;
        call.check_derived_shapes()?;
        call.check_outputs(pass.outputs())?;
        [Mask, Bias].into_iter().try_for_each(|operand| call.check_broadcast(operand, &problem))?;
        call.check_block_mask(&problem)?;
        Ok(problem)
    }

    /// The call that maps `mask_mod`'s blocks for an attention with these functions and tensors.
    ///
    /// It ignores what the map does not depend on, and adds [`Operand::BlockMask`].
    pub fn mapping(layout: Layout, functions: &Functions, specs: &Operands<TensorSpec>) -> Result<Self> {
        let Some(mask_mod) = functions.mask_mod() else {
            return Err(Error::Invalid("mask_mod is missing; a block mask is made from one".into()));
        };
        let inputs = specs.iter().filter(|(operand, _)| operand.is_mapped_by(mask_mod));
        let mut own: Operands<_> = inputs.map(|(operand, &spec)| (operand, spec)).collect();
        for (operand, like) in [(Q, Q), (K, K), (V, K), (Out, Q)] {
            // Any device has a plan for narrow heads of float16.
            if let Some((_, rows)) = specs.get(like).and_then(|spec| spec.shape().split_last()) {
                own.set(operand, TensorSpec::contiguous(operand, F16, &[rows, &[8]].concat())?);
            }
        }
        let functions = Functions { score_mod: None, mask_mod: Some(mask_mod.clone()) };
        let mut problem = Self::with_functions(&Options { layout, ..Options::default() }, &functions, &own)?;
        let shape = problem.block_map(Masking::Function).unwrap_or_default().shape();
        problem.views.set(BlockMask, TensorSpec::contiguous(BlockMask, I32, &shape)?.broadcast_view());
        Ok(Self { only_maps: true, ..problem })
    }
}

impl Call<'_> {
    fn check_backward_operands(&self) -> Result<()> {
        let has = |operand| self.given(operand).is_some();
        ensure!(!has(PageTable), "page_table was given with gradients, but paged caches have no backward pass");
        ensure!(!has(Status), "status was given with gradients, but only a forward pass reports one");
        if has(Qv) {
            return Err(Error::Unsupported("qv has no backward pass; join it to q, and v to k, instead".into()));
        }
        ensure!(has(DOut), "dout is missing; a call with gradients needs it, if only as zeros");
        ensure!(has(Stats) || has(Lse), "stats is missing; backward needs forward's stats or, failing that, its lse");
        for &gradient in Pass::Backward.outputs().iter().filter(|&&gradient| has(gradient)) {
            let primal = gradient.primal().unwrap_or(gradient);
            ensure!(has(primal), "{gradient} was asked for, but the call has no {primal}");
        }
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
                DBias | DSinks | DTable0 | DTable1 | DTable2 | DTable3 | DTable4 | DTable5 | DTable6 | DTable7 => {
                    self.check_gradient_dtype(operand)?;
                    continue;
                }
                // What reads a table decides its type.
                Table0 | Table1 | Table2 | Table3 | Table4 | Table5 | Table6 | Table7 => continue,
                AlibiSlopes | Sinks => (&[F16, BF16, F32, F64], "a float type"),
                BlockMask => (&[I32], "int32"),
                Lse | Stats | DLse => (&[F32], "float32"),
                Seed | Status => (&[I64], "int64"),
                Mask => (&[Bool], "bool (pass values to add to the scores as bias)"),
                Bias => (&[F16, BF16, F32, F64], "a float type (pass booleans as mask)"),
                CuSeqlensQ | CuSeqlensK | SequsedQ | SequsedK | KStart | PageTable | PageIndptr => {
                    (&[I32, I64], "int32 or int64")
                }
                _ => return Err(Error::Invalid(format!("{operand} is an operand of append, not of attention"))),
            };
            check_dtype(operand, spec, accepted, wording)?;
        }
        Ok(())
    }

    fn check_gradient_dtype(&self, gradient: Operand) -> Result<()> {
        let primal = gradient.primal().unwrap_or(gradient);
        let dtype = self.specs[primal].dtype();
        ensure!(
            matches!(dtype, F16 | BF16 | F32 | F64),
            "{gradient} was asked for, but {primal} is {dtype}; only floats have gradients"
        );
        check_dtype(gradient, &self.specs[gradient], &[dtype, F32], &format!("float32 or the same as {primal}'s"))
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
            check_shape(operand, spec, expected.shape())?;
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
