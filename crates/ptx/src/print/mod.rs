//! Turns a kernel into PTX text.

mod op;
mod stand_in;

use std::fmt::{self, Display, Write};

use crate::Target;
use crate::ir::{Kernel, Parameter, Register, Statement, Type};

/// The text for a GPU that has every instruction.
impl Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.print(f, Target::Sm90a)
    }
}

impl Kernel {
    /// The text for a GPU that runs `target`. A kernel that needs more names the target that it needs.
    pub fn ptx(&self, target: Target) -> String {
        let mut text = String::new();
        self.print(&mut text, target).expect("a string takes any text");
        text
    }

    fn print(&self, f: &mut impl Write, available: Target) -> fmt::Result {
        let target = self.least_target().max(available.min(Target::Sm90));
        let (major, minor) = self.version();
        writeln!(f, ".version {major}.{minor}\n.target {}\n.address_size 64", target.name())?;
        writeln!(f, ".extern .shared .align 1024 .b8 shared[];")?;
        let parameters = self.parameters.iter().enumerate().map(|(index, kind)| match kind {
            Parameter::Scalar(ty) => format!("  .param .{} arg{index}", op::bits(*ty)),
            Parameter::TensorMap => format!("  .param .align 64 .b8 arg{index}[128]"),
        });
        writeln!(f, ".visible .entry {}(\n{}\n)", self.name, parameters.collect::<Vec<_>>().join(",\n"))?;
        writeln!(f, ".maxntid {}, 1, 1\n.minnctapersm {}", self.threads, self.residents)?;
        writeln!(f, "{{")?;
        for ty in [Type::Pred, Type::U32, Type::U64] {
            writeln!(f, "  .reg .{} {}<{}>;", op::bits(ty), prefix(ty), self.registers.len())?;
        }
        let mut printer = Printer { kernel: self, target, text: String::new(), rare_text: String::new(), labels: 0 };
        printer.block(&self.body, None)?;
        writeln!(f, "{}  ret;\n{}}}", printer.text, printer.rare_text)
    }
}

fn prefix(ty: Type) -> &'static str {
    match ty {
        Type::Pred => "%p",
        Type::U32 | Type::S32 | Type::F32 => "%r",
        Type::U64 | Type::S64 => "%rd",
    }
}

struct Printer<'a> {
    kernel: &'a Kernel,
    target: Target,
    text: String,
    /// Blocks that follow the kernel's last instruction.
    rare_text: String,
    labels: u32,
}

impl Printer<'_> {
    fn name(&self, register: Register) -> String {
        format!("{}{}", prefix(self.kernel.registers[register.0 as usize]), register.0)
    }

    fn label(&mut self) -> String {
        self.labels += 1;
        format!("L{}", self.labels)
    }

    /// `exit` is the label after the innermost loop.
    fn block(&mut self, statements: &[Statement], exit: Option<&str>) -> fmt::Result {
        statements.iter().try_for_each(|statement| self.statement(statement, exit))
    }

    fn statement(&mut self, statement: &Statement, exit: Option<&str>) -> fmt::Result {
        match statement {
            Statement::Op(op) => {
                let stand_in = if self.target == Target::Sm80 { self.stand_in(op) } else { None };
                let text = stand_in.unwrap_or_else(|| self.op(op));
                writeln!(self.text, "  {text}")
            }
            Statement::If { condition, then, otherwise, rare } => {
                let (condition, other, end) = (self.name(*condition), self.label(), self.label());
                if *rare {
                    writeln!(self.text, "  @{condition} bra {other};")?;
                    let main = std::mem::take(&mut self.text);
                    self.block(then, exit)?;
                    let aside = std::mem::replace(&mut self.text, main);
                    writeln!(self.rare_text, "{other}:\n{aside}  bra {end};")?;
                } else {
                    writeln!(self.text, "  @!{condition} bra {other};")?;
                    self.block(then, exit)?;
                    writeln!(self.text, "  bra {end};\n{other}:")?;
                }
                self.block(otherwise, exit)?;
                writeln!(self.text, "{end}:")
            }
            Statement::Loop(body) => {
                let (top, end) = (self.label(), self.label());
                writeln!(self.text, "{top}:\n  .pragma \"nounroll\";")?;
                self.block(body, Some(&end))?;
                writeln!(self.text, "  bra {top};\n{end}:")
            }
            Statement::Break(condition) => {
                let condition = self.name(*condition);
                writeln!(self.text, "  @{condition} bra {};", exit.expect("a break is inside a loop"))
            }
        }
    }
}
