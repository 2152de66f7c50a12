//! Collects the decisions about one type's input, which are printed and stored in the manifest.

use bpb_tabular::table::Table;
use hashbrown::HashSet;

use crate::input::Notes;

/// The notes of one node type or edge type, by topic.
#[derive(Default)]
pub struct NotesBuilder(Notes);

impl NotesBuilder {
    /// Sets the note on `topic` to `text`, replacing any earlier one.
    pub fn set_text(&mut self, topic: &str, text: impl Into<String>) {
        self.0.insert(topic.into(), text.into());
    }

    /// Appends those of `items` that the comma-separated note on `topic` does not have.
    pub fn extend_list(&mut self, topic: &str, items: impl Iterator<Item = String>) {
        let note = self.0.get(topic).map_or("", String::as_str);
        let existing = HashSet::<&str>::from_iter(note.split(", "));
        let new_items = items.filter(|item| !item.split(", ").all(|part| existing.contains(part)));
        let items =
            Some(note.to_owned()).filter(|note| !note.is_empty()).into_iter().chain(new_items);
        let text = Vec::from_iter(items).join(", ");
        drop(existing);
        if !text.is_empty() {
            self.set_text(topic, text);
        }
    }

    /// Adds `columns` to the list on `topic`, which covers every part and file.
    pub fn add_columns(&mut self, topic: &str, table: &Table, columns: &[usize]) {
        self.extend_list(topic, columns.iter().map(|&column| table.describe_column(column)));
    }

    /// Lists the columns of `table` that are neither `used` nor a data frame's row numbers.
    pub fn add_unread_columns(&mut self, topic: &str, table: &Table, used: &[usize]) {
        let mut used = HashSet::<usize>::from_iter(used.iter().copied());
        used.extend(table.index.get_column().filter(|_| table.index.counter_start.is_some()));
        let unread = (0..table.fields.len()).filter(|column| !used.contains(column));
        self.add_columns(topic, table, &Vec::from_iter(unread));
    }

    /// Removes and returns the notes.
    pub fn take_notes(&mut self) -> Notes {
        std::mem::take(&mut self.0)
    }
}
