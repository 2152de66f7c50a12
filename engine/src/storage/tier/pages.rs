//! Dividing every table into pages of one size.
//!
//! A page holds one row of the widest column, or as many neighbor ids or narrower rows as fit in
//! the same space. One cache and one ranking therefore serve both rows and adjacency lists.

use std::ops::Range;

use bpb_core::{Error, Result};

use crate::config::fingerprint::format_list;

/// Each page costs about ten bytes of metadata, which would be too much for smaller pages.
const MIN_PAGE_BYTES: usize = 256;

/// The pages of one table. A table is the concatenation of one array of each partition.
#[derive(Clone, Copy, Debug)]
pub struct TablePages {
    /// The size of one item: a row, a neighbor id or a byte of text.
    pub item_bytes: usize,
    /// The number of items in the table.
    pub item_count: usize,
    /// The number of items in a full page.
    pub items_per_page: usize,
    first_page: u32,
}

/// The mapping from the items of all tables to consecutively numbered pages.
#[derive(Clone, Debug)]
pub struct PageLayout {
    /// The size of every page.
    pub page_bytes: usize,
    /// The pages of each table, in page order.
    pub tables: Vec<TablePages>,
    /// The total number of pages.
    pub page_count: usize,
}

impl TablePages {
    /// Returns the page that contains `item`, and the item's byte offset within that page.
    #[inline]
    pub fn locate_item(&self, item: usize) -> (u32, usize) {
        match self.items_per_page {
            1 => (self.first_page + item as u32, 0),
            items_per_page => (
                self.first_page + (item / items_per_page) as u32,
                item % items_per_page * self.item_bytes,
            ),
        }
    }

    /// Returns the range of this table's page numbers.
    pub fn page_range(&self) -> Range<usize> {
        self.first_page as usize
            ..self.first_page as usize + self.item_count.div_ceil(self.items_per_page)
    }

    /// Returns the byte range of the table that `page` contains.
    pub fn get_byte_range(&self, page: u32) -> Range<usize> {
        let first_item = (page - self.first_page) as usize * self.items_per_page;
        first_item * self.item_bytes
            ..self.item_count.min(first_item + self.items_per_page) * self.item_bytes
    }
}

impl PageLayout {
    /// Creates the layout of `tables`, each given as `(item_bytes, item_count)`.
    ///
    /// Fails if the page count does not fit in a `u32`.
    pub fn new(tables: &[(usize, usize)]) -> Result<Self> {
        let max_item_bytes = tables.iter().map(|&(item_bytes, _)| item_bytes).max().unwrap_or(1);
        let page_bytes = MIN_PAGE_BYTES.next_multiple_of(max_item_bytes);
        let mut page_count = 0;
        let tables = Vec::from_iter(tables.iter().map(|&(item_bytes, item_count)| {
            let table = TablePages {
                item_bytes,
                item_count,
                items_per_page: page_bytes / item_bytes,
                first_page: page_count as u32,
            };
            page_count += table.page_range().len();
            table
        }));
        if page_count >= u32::MAX as usize {
            return Err(Error::BadRequest(format!(
                "the data needs {page_count} pages of {page_bytes} bytes, and one process supports fewer than 2^32\n  help: use more stores"
            )));
        }
        Ok(Self { page_bytes, tables, page_count })
    }

    /// Returns this layout's part of the warm state fingerprint. The text is stored: do not change
    /// it.
    pub(super) fn format_fingerprint(&self) -> String {
        let tables = format_list(self.tables.iter().map(|table| {
            format!(
                "TableUnits {{ item_bytes: {}, items: {}, items_per_unit: {}, first: {} }}",
                table.item_bytes, table.item_count, table.items_per_page, table.first_page
            )
        }));
        format!(
            "Units {{ unit_bytes: {}, tables: {tables}, count: {} }}",
            self.page_bytes, self.page_count
        )
    }
}
