//! Ops that treat each element or each row by itself.

use pewter_graph::{Activation, Function, Result, RopePairs, Shape, Tensor};
use serde::Serialize;

use super::array::{Array, Vectors, Walk, move_bits};
use super::{Bindings, Epilogue, Lowering};
use crate::dispatch::{Resource, Word, Work};
use crate::layout::{Layout, UNIT};

const THREADS: usize = 256;
const EMBED_THREADS: usize = 64;
/// Moving an element takes about as long as this many multiplications.
pub const ELEMENT_WORK: usize = 16;

/// Threads for a workgroup that reduces `elements` values.
pub fn threads_for(elements: usize) -> usize {
    elements.next_power_of_two().clamp(64, THREADS)
}

/// What names the row of a table that each row of a result gets.
#[derive(Clone, Copy, PartialEq)]
pub enum Lookup {
    Tokens,
    Positions,
    Ids(Tensor),
}

#[derive(Serialize)]
struct Embed<'a> {
    table: Layout,
    short_loads: bool,
    /// The rows of the table, if positions choose among them.
    positions: Option<usize>,
    /// The rows come with the step.
    from_host: bool,
    out: &'a Array,
    threads: usize,
}

#[derive(Serialize)]
struct Gather<'a> {
    table: &'a Array,
    out: &'a Array,
    threads: usize,
}

#[derive(Serialize)]
struct Map {
    function: &'static str,
    activation_name: Option<&'static str>,
}

#[derive(Serialize)]
struct Rotate {
    /// A pair is two neighbours.
    adjacent: bool,
}

impl Lowering<'_> {
    pub(super) fn embed(&mut self, table: Tensor, ids: Option<Tensor>, out: Tensor) -> Result<()> {
        if self.graph.weight(table).is_some() {
            return self.embed_rows(table, ids.map_or(Lookup::Tokens, Lookup::Ids), out);
        }
        let table = self.array("table", table, 2)?;
        self.gather(table, ids, out)
    }

    pub(super) fn embed_rows(&mut self, table: Tensor, lookup: Lookup, out: Tensor) -> Result<()> {
        let weight = self.weight(table)?;
        let positions = (lookup == Lookup::Positions).then_some(weight.rows());
        let (rows, columns) = (self.graph.info(out).shape.rows, weight.columns());
        let out = self.rows("out", out)?.written().vectorised(columns);
        let (threads, dtype) = (EMBED_THREADS, weight.dtype().to_string());
        let groups = columns.div_ceil(UNIT * threads);
        self.begin(format!("embed {dtype}"));
        for piece in self.pieces(table)? {
            let bindings = Bindings::sliced().array(&out).index("first_id", piece.start);
            let bindings = match lookup {
                Lookup::Tokens => bindings.read("sampled", Resource::Sampled),
                Lookup::Positions => bindings,
                Lookup::Ids(ids) => self.bind_ids(bindings, ids)?,
            };
            let (bindings, layout) = self.bind_matrix(bindings, "table", table, piece)?;
            let short_loads = self.has_short_loads(std::slice::from_ref(&layout));
            let parameters =
                Embed { table: layout, short_loads, positions, from_host: false, out: &out, threads };
            self.emit("embed", &dtype, bindings, parameters, move |step| [step.rows(rows), groups, 1]);
        }
        Ok(())
    }

    /// The rows come with the step, as the file has them.
    pub(super) fn host_rows(&mut self, table: Tensor, out: Tensor) -> Result<()> {
        let weight = self.weight(table)?;
        let (dtype, groups) = (weight.dtype().to_string(), weight.columns().div_ceil(UNIT * EMBED_THREADS));
        self.begin(format!("embed {dtype}"));
        let out = self.rows("out", out)?.written().vectorised(weight.columns());
        let bindings = Bindings::sliced().array(&out).index("first_id", 0).read("table", Resource::StepData);
        let bindings = bindings.read("table_origin", self.words(vec![0]));
        let (table, threads) = (Layout::of_rows(weight), EMBED_THREADS);
        let bindings = self.bind_grids(bindings, &table);
        let parameters =
            Embed { table, short_loads: false, positions: None, from_host: true, out: &out, threads };
        self.emit("embed", &dtype, bindings, parameters, move |step| [step.tokens, groups, 1]);
        Ok(())
    }

    pub(super) fn select_outputs(&mut self, x: Tensor, out: Tensor) -> Result<()> {
        let table = self.rows("table", x)?;
        self.gather(table, None, out)
    }

    fn gather(&mut self, table: Array, ids: Option<Tensor>, out: Tensor) -> Result<()> {
        self.begin("gather");
        let shape = &self.graph.info(out).shape;
        let (rows, columns) = (shape.rows, shape.row_len());
        let mut arrays = [table, self.rows("out", out)?.written()].map(|array| array.vectorised(columns));
        move_bits(&mut arrays);
        let bindings =
            Bindings::sliced().arrays(&arrays).word("rows", Word::Rows(rows, 1)).index("columns", columns);
        let bindings = match ids {
            Some(ids) => self.bind_ids(bindings, ids)?,
            None => bindings,
        };
        let parameters = Gather { table: &arrays[0], out: &arrays[1], threads: THREADS };
        let groups = move |rows: usize| (rows * columns.div_ceil(4)).div_ceil(THREADS);
        self.emit("gather", "", bindings, parameters, move |step| [groups(step.rows(rows)), 1, 1]).work =
            Work::Each(rows, columns * ELEMENT_WORK);
        Ok(())
    }

    pub(super) fn bind_ids(&mut self, bindings: Bindings, ids: Tensor) -> Result<Bindings> {
        let ids = self.array("ids", ids, 2)?;
        Ok(bindings.read("ids", ids.resource).index("ids_offset", ids.offset))
    }

    pub(super) fn map(
        &mut self,
        function: Function,
        operands: &[Tensor],
        epilogue: &Epilogue,
        out: Tensor,
    ) -> Result<()> {
        let operands = Vec::from_iter(["a", "b", "c"].into_iter().zip(operands.iter().copied().map(Some)));
        let arrays = self.arrays(&epilogue.after(&operands), out)?;
        self.map_arrays(function, arrays, epilogue, &self.graph.info(out).shape);
        Ok(())
    }

    pub(super) fn map_arrays(
        &mut self,
        function: Function,
        mut arrays: Vec<Array>,
        epilogue: &Epilogue,
        shape: &Shape,
    ) {
        let name = function.name();
        self.begin(format!("map {name}"));
        if function == Function::Copy {
            move_bits(&mut arrays);
        }
        let (walks, columns) = Walk::of_elements(shape, &arrays);
        for walk in walks.into_iter().map(|walk| walk.vectorised(columns)) {
            let bindings = walk.bind(columns).float("amount", function.amount().unwrap_or(0.0));
            let parameters = (
                Map { function: name, activation_name: function.activation().map(Activation::name) },
                epilogue,
            );
            self.emit_for_threads(("map", name), &walk, columns.div_ceil(4), bindings, parameters);
        }
    }

    pub(super) fn rotate(&mut self, [x, cos, sin]: [Tensor; 3], pairs: RopePairs, out: Tensor) -> Result<()> {
        self.begin("rotate");
        let shape = &self.graph.info(out).shape;
        let (columns, count) = (shape.innermost(), self.graph.info(cos).shape.innermost());
        let arrays = self.arrays(&[("x", Some(x)), ("cosines", Some(cos)), ("sines", Some(sin))], out)?;
        let threads = count.div_ceil(4) + (columns - 2 * count).div_ceil(4);
        for walk in Walk::of_vectors(shape, &arrays) {
            let walk = if count.is_multiple_of(4) { walk.vectorised(columns) } else { walk };
            let bindings = walk.bind(columns).index("pairs", count).index("vector_threads", threads);
            let parameters = Rotate { adjacent: pairs == RopePairs::Adjacent };
            self.emit_for_threads(("rotate", ""), &walk, threads, bindings, parameters);
        }
        Ok(())
    }

    /// For a kernel that has `vector_threads` for each of a walk's vectors.
    fn emit_for_threads(
        &mut self,
        (template, detail): (&'static str, &str),
        walk: &Walk,
        vector_threads: usize,
        bindings: Bindings,
        parameters: impl Serialize,
    ) {
        let (rows, each) = walk.count();
        let groups = move |rows: usize| (rows * each * vector_threads).div_ceil(THREADS);
        let parameters = (parameters, Vectors { arrays: &walk.arrays, threads: THREADS });
        self.emit(template, detail, bindings, parameters, move |step| [groups(step.rows(rows)), 1, 1]).work =
            Work::Each(rows, each * 4 * vector_threads * ELEMENT_WORK);
    }
}
