//! Branches and loops that run on the device.

use crate::ir::Statement;
use crate::record::{append, nested};
use crate::{I32, Pred, Value, var};

/// Runs `then` in the threads where `condition` holds, and `otherwise` in the rest.
pub fn branch(condition: Pred, then: impl FnOnce(), otherwise: impl FnOnce()) {
    append(Statement::If { condition: condition.0, then: nested(then), otherwise: nested(otherwise), rare: false });
}

/// Runs `body` in the threads where `condition` holds.
pub fn when(condition: Pred, body: impl FnOnce()) {
    branch(condition, body, || {});
}

/// Like [`when`], but keeps `body` out of the surrounding code's way.
pub fn rarely(condition: Pred, body: impl FnOnce()) {
    append(Statement::If { condition: condition.0, then: nested(body), otherwise: Vec::new(), rare: true });
}

/// The way out of the innermost [`repeat`].
pub struct Exit(());

impl Exit {
    /// Leaves the loop in the threads where `condition` holds.
    pub fn when(&self, condition: Pred) {
        append(Statement::Break(condition.0));
    }
}

/// Repeats `body` until it takes its exit.
pub fn repeat(body: impl FnOnce(&Exit)) {
    append(Statement::Loop(nested(|| body(&Exit(())))));
}

/// Runs `body` for every `step`th index from `start` up to, but not including, `end`.
pub fn for_each(start: impl Value<i32>, end: impl Value<i32>, step: i32, body: impl FnOnce(I32)) {
    let index = var(start);
    // Testing at the bottom saves a branch in every round.
    when(index.lt(end), || {
        repeat(|exit| {
            body(index);
            index.set(index + step);
            exit.when(index.ge(end));
        });
    });
}
