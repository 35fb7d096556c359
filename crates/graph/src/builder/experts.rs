//! The ops that choose among a stack of matrices.

use super::Builder;
use crate::{
    Activation, DType, Error, Experts, Gating, Op, Result, Route, Rows, Scoring, Shape, Stack, Tensor, ensure,
};

impl Builder {
    pub fn route(&mut self, mut route: Route) -> Result<Tensor> {
        route.logits = self.activation(route.logits)?;
        let ((rows, experts), choices) = (self.varying_vectors(route.logits)?, route.choices);
        ensure!(
            experts <= Route::MAX_EXPERTS && (1..=experts.min(Route::MAX_CHOICES)).contains(&choices),
            "cannot choose {choices} of {experts} experts; the most are {} of {}",
            Route::MAX_CHOICES,
            Route::MAX_EXPERTS
        );
        ensure!(
            route.bias.is_none() || route.scoring == Scoring::Sigmoid,
            "only sigmoid scores can have a bias"
        );
        ensure!(
            route.groups.is_none_or(|groups| groups.suit(experts, choices)),
            "cannot choose {choices} of {experts} experts within {:?}",
            route.groups
        );
        ensure!(
            route.groups.is_none() || route.bias.is_some() || route.scoring == Scoring::Softmax,
            "sigmoid scores in groups need a bias"
        );
        route.bias = route.bias.map(|bias| self.vector(bias, experts)).transpose()?;
        route.scales = self.vector(route.scales, experts)?;
        self.push_node(Op::Route(route), DType::F32, Shape::new(rows, &[choices, 2]))
    }

    pub fn experts(&mut self, mut op: Experts) -> Result<Tensor> {
        op.x = self.activation(op.x)?;
        let (rows, width) = self.varying_vectors(op.x)?;
        let logits = self.nodes.iter().rev().find_map(|node| match node.op {
            Op::Route(route) if node.output == Some(op.routes) => Some(self.shape(route.logits)),
            _ => None,
        });
        let Some(count) = logits.filter(|logits| logits.rows == rows).map(Shape::last) else {
            return Err(Error::Invalid(format!(
                "experts need routes for each row of {:?}",
                self.shape(op.x)
            )));
        };
        let inner = self.constant(op.down.weight)?.columns();
        ensure!(
            (width | inner).is_multiple_of(Experts::GRAIN),
            "experts need widths that are multiples of {}, not {width} and {inner}",
            Experts::GRAIN
        );
        for (stack, dims) in op.stacks().into_iter().zip([[inner, width], [width, inner], [inner, width]]) {
            self.check_stack(stack, count, dims)?;
        }
        ensure!(
            !matches!(op.gating, Gating::Plain(Activation::LeakyRelu(_))),
            "experts cannot have a leaky gate"
        );
        if let Gating::Clamped { alpha, limit } = op.gating {
            let is_sound = [alpha, limit].iter().all(|number| number.is_normal() && *number > 0.0);
            ensure!(op.up.is_some(), "a clamped gate needs something to gate");
            ensure!(is_sound, "a clamped gate needs positive numbers, not {alpha} and {limit}");
        }
        self.push_node(Op::Experts(op), DType::F32, Shape::new(rows, &[width]))
    }

    pub fn head_linear(&mut self, x: Tensor, weight: Tensor) -> Result<Tensor> {
        let ([heads, k], n) =
            (self.dense_heads(x)?, self.constant(weight)?.dims().get(1).copied().unwrap_or(0));
        ensure!(
            k.is_multiple_of(Experts::GRAIN),
            "cannot multiply heads of {k}, no multiple of {}",
            Experts::GRAIN
        );
        self.check_stack(Stack { weight, first_row: 0, bias: None }, heads, [n, k])?;
        self.push_node(Op::HeadLinear { x, weight }, DType::F32, Shape::new(self.shape(x).rows, &[heads, n]))
    }

    fn check_stack(
        &self,
        Stack { weight, first_row, bias }: Stack,
        count: usize,
        [n, k]: [usize; 2],
    ) -> Result<()> {
        let weight = self.constant(weight)?;
        let has_room =
            |rows: usize| rows >= first_row + n && (rows | first_row).is_multiple_of(Experts::GRAIN);
        ensure!(
            matches!(*weight.dims(), [experts, rows, columns] if (experts, columns) == (count, k) && has_room(rows)),
            "{weight:?} is not a stack of {count} matrices of {:?} from row {first_row} on",
            [n, k]
        );
        if let Some(bias) = bias.map(|bias| self.constant(bias)).transpose()? {
            ensure!(bias.dims() == [count, n], "{weight:?} needs a bias of {:?}, not {bias:?}", [count, n]);
        }
        Ok(())
    }

    fn varying_vectors(&self, x: Tensor) -> Result<(Rows, usize)> {
        match self.shape(x) {
            Shape { rows: rows @ (Rows::Tokens | Rows::Outputs), inner } if inner.len() == 1 => {
                Ok((*rows, inner[0]))
            }
            shape => {
                Err(Error::Invalid(format!("expected a vector for each token or output, found {shape:?}")))
            }
        }
    }
}
