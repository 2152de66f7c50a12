//! Fills and reads the table of a table plan. This is ParGNN's pipeline: a partition's halo rows
//! travel while the next is computed, and a reader that would wait sums inner edges meanwhile.

use std::collections::VecDeque;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::context::PassContext;
use super::table_plan::TablePlan;
use crate::distributed::HaloExchange;
use crate::ops::{Backend, StaticCsr};
use crate::torch::Buffer;

/// The rows of one table plan in one pass.
pub struct MessageTable<'a> {
    table_plan: &'a TablePlan,
    exchange: HaloExchange<'a>,
    table: Tensor,
    received_count: usize,
    /// The sums over the inner edges of the next readers, as far as they have been computed.
    inner_sums: VecDeque<Option<Tensor>>,
}

/// What one reader aggregates.
pub struct ReaderInput<'a> {
    pub outer_edges: &'a StaticCsr,
    /// It has every row that those edges read.
    pub table: &'a Tensor,
    /// The sums over its inner edges, if the table plan separates those.
    pub inner_sums: Option<Tensor>,
}

impl ReaderInput<'_> {
    /// Returns the sums over all of the reader's edges, followed by `root`.
    pub fn aggregate(&self, backend: &dyn Backend, root: Option<&Tensor>) -> Result<Tensor> {
        backend.aggregate(&self.outer_edges.adjacency, self.table, self.inner_sums.as_ref(), root)
    }
}

impl<'a> MessageTable<'a> {
    /// Allocates rows of `width` values. Every rank must call it at the same point.
    pub fn new(table_plan: &'a TablePlan, width: usize, context: &PassContext<'a>) -> Result<Self> {
        let table = match context.backend.device() {
            Device::Cpu => Buffer::new(table_plan.row_count * width)?.into_tensor(width),
            device => {
                Tensor::f_empty([table_plan.row_count as i64, width as i64], (Kind::Float, device))?
            }
        };
        let exchange =
            HaloExchange::start(context.group, context.communicator, &table_plan.halo, width);
        Ok(Self { table_plan, exchange, table, received_count: 0, inner_sums: VecDeque::new() })
    }

    /// Stores the rows of `producer`, which are the concatenation of `blocks`, and sends those
    /// that other ranks read.
    pub fn write_rows(
        &mut self,
        producer: usize,
        blocks: &[&Tensor],
        context: &mut PassContext<'_>,
    ) -> Result<()> {
        let rows = self.table.f_narrow(
            0,
            self.table_plan.producer_offsets[producer] as i64,
            blocks[0].size2()?.0,
        )?;
        let mut column = 0;
        for block in blocks {
            let width = block.size2()?.1;
            rows.f_narrow(1, column, width)?.f_copy_(&block.f_detach()?)?;
            column += width;
        }
        for transfer in self.table_plan.halo.sends.get(producer).into_iter().flatten() {
            self.exchange.enqueue(transfer, rows.f_index_select(0, &transfer.rows)?);
        }
        if context.is_pipelined {
            context.sent_bytes += self.exchange.flush(Some(producer))?;
        }
        Ok(())
    }

    /// Receives the rows that `reader` needs, and returns whether it has them all. Unless it
    /// `blocks`, it takes only those that have arrived.
    fn receive_rows(
        &mut self,
        reader: usize,
        blocks: bool,
        context: &mut PassContext<'_>,
    ) -> Result<bool> {
        let receives = &self.table_plan.halo.receives;
        let needed_count = if context.is_pipelined {
            self.table_plan.readers[reader].message_count
        } else {
            receives.len()
        };
        for transfer in receives[..needed_count].iter().skip(self.received_count) {
            if !blocks && !self.exchange.has_arrived(transfer)? {
                return Ok(false);
            }
            context.record_compute(reader)?;
            let rows = self.exchange.receive(transfer)?;
            context.record_waiting()?;
            self.table
                .f_narrow(0, transfer.rows as i64, transfer.row_count as i64)?
                .f_copy_(&rows)?;
            self.received_count += 1;
        }
        Ok(true)
    }

    /// Waits for the input of `reader`. Readers call it in order, after every producer has written.
    pub fn read_rows(
        &mut self,
        reader: usize,
        context: &mut PassContext<'_>,
    ) -> Result<ReaderInput<'_>> {
        context.sent_bytes += self.exchange.flush(None)?;
        let readers = &self.table_plan.readers;
        loop {
            let next_reader = reader + self.inner_sums.len();
            let blocks = !context.is_pipelined || next_reader == readers.len();
            if self.receive_rows(reader, blocks, context)?
                && let Some(inner_sums) = self.inner_sums.pop_front()
            {
                return Ok(ReaderInput {
                    outer_edges: &readers[reader].outer_edges,
                    table: &self.table,
                    inner_sums,
                });
            }
            let aggregate = |edges: &StaticCsr| {
                context.backend.aggregate(&edges.adjacency, &self.table, None, None)
            };
            self.inner_sums
                .push_back(readers[next_reader].inner_edges.as_ref().map(aggregate).transpose()?);
            context.record_compute(next_reader)?;
        }
    }
}
