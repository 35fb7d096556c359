//! A table that stays on the host, and sends each step its tokens' rows with the step's data.

use pewter_graph::{Error, Graph, Op, Result, Sampled, Step, Tensor, Token, Weight};

use crate::step_data::FIRST_HOST_ROW;

pub struct HostTable {
    table: Weight,
    /// The graph's draws, if it has any as an output.
    pub sampled: Option<Tensor>,
    /// Those of the last finished step that drew.
    drawn: Vec<Sampled>,
}

impl HostTable {
    pub fn of(graph: &Graph) -> Option<Self> {
        let table = graph.nodes().iter().find_map(|node| match node.op {
            Op::HostRows { table } => graph.weight(table).cloned(),
            _ => None,
        })?;
        let draws = graph.nodes().iter().filter(|node| matches!(node.op, Op::Sample { .. }));
        let sampled = draws.filter_map(|node| node.output).find(|out| graph.outputs().contains(out));
        Some(Self { table, sampled, drawn: Vec::new() })
    }

    pub fn note_draws(&mut self, bytes: &[u8]) {
        self.drawn = bytemuck::pod_collect_to_vec(bytes);
    }

    /// Kernels take all of `words` for a matrix with the table's rows.
    pub fn make_room(&self, step: &Step, words: &mut Vec<u32>) {
        let row_bytes = self.table.row_bytes();
        let first = (4 * words.len()).div_ceil(row_bytes);
        words[FIRST_HOST_ROW] = first as u32;
        words.resize(((first + step.tokens.len()) * row_bytes).div_ceil(4), 0);
    }

    pub fn fill(&self, step: &Step, words: &mut [u32]) -> Result<()> {
        let first = words[FIRST_HOST_ROW] as usize;
        let rows = bytemuck::cast_slice_mut::<u32, u8>(words).chunks_exact_mut(self.table.row_bytes());
        step.tokens
            .iter()
            .zip(rows.skip(first))
            .try_for_each(|(&token, row)| self.table.read_rows(self.id(token)?, row))
    }

    fn id(&self, token: Token) -> Result<usize> {
        let row = match token {
            Token::Id(id) => return Ok(id as usize),
            Token::Sampled(row) => self.drawn.get(row as usize),
        };
        let unread =
            || Error::Invalid(format!("a draw must be read back to find its row of {:?}", self.table));
        row.map(|row| if row.token == Sampled::NOT_FINITE { 0 } else { row.token as usize })
            .ok_or_else(unread)
    }
}
