//! Elementwise nodes that a kernel applies to its result before it stores it. `kernels/include/arrays.wgsl` is the other
//! side.

use pewter_graph::{Activation, DType, Function, Graph, Node, Op, Result, Tensor};
use serde::Serialize;

use super::Lowering;
use super::array::Array;
use crate::shader::float;

/// The arrays that an epilogue can read.
const OPERANDS: [&str; 3] = ["operand0", "operand1", "operand2"];
/// As an operand, the result of the stage before.
const VALUE: &str = "value";

pub(super) type Named = (&'static str, Option<Tensor>);

#[derive(Clone, Default, Serialize)]
pub(super) struct Epilogue {
    #[serde(rename = "epilogue")]
    stages: Vec<Stage>,
    #[serde(skip)]
    operands: Vec<Named>,
}

#[derive(Clone, Serialize)]
struct Stage {
    /// What the value is rounded to first, as it would be if it were stored.
    rounding: &'static str,
    function: &'static str,
    activation: Option<&'static str>,
    /// A WGSL expression. A model has few amounts, and kernels have few parameters to spare, so it is a literal.
    amount: String,
    operands: Vec<&'static str>,
}

impl Epilogue {
    /// `maps` follow `node` as the fusion pass found them.
    pub fn new(graph: &Graph, node: &Node, maps: &[Node]) -> Self {
        let (mut epilogue, mut value) = (Self::default(), node.output);
        for Node { op, output, .. } in maps {
            let Op::Map { function, operands } = op else { continue };
            let name =
                |&operand: &Tensor| if Some(operand) == value { VALUE } else { epilogue.read(Some(operand)) };
            let operands = operands.iter().map(name).collect();
            epilogue.stages.push(Stage {
                rounding: value.map_or(DType::F32, |value| graph.info(value).dtype).name(),
                function: function.name(),
                activation: function.activation().map(Activation::name),
                amount: float(function.amount().unwrap_or(0.0)),
                operands,
            });
            value = *output;
        }
        epilogue
    }

    fn read(&mut self, operand: Option<Tensor>) -> &'static str {
        let name = OPERANDS[self.operands.len()];
        self.operands.push((name, operand));
        name
    }

    /// Starts by adding `amount` times an array that is no tensor of the graph, and gives that array's name.
    pub fn add_first(&mut self, amount: &str) -> &'static str {
        let (function, name) = (Function::AddScaled(0.0).name(), self.read(None));
        let (rounding, operands) = (DType::F32.name(), vec![VALUE, name]);
        self.stages
            .insert(0, Stage { rounding, function, activation: None, amount: amount.into(), operands });
        name
    }

    /// A kernel's own operands, and then these.
    pub fn after(&self, own: &[Named]) -> Vec<Named> {
        [own, &self.operands].concat()
    }
}

impl Lowering<'_> {
    /// What an epilogue reads, broadcast to `rank` dimensions.
    pub(super) fn operands(&mut self, epilogue: &Epilogue, rank: usize) -> Result<Vec<Array>> {
        epilogue.operands.iter().filter_map(|&(name, tensor)| Some(self.array(name, tensor?, rank))).collect()
    }
}
