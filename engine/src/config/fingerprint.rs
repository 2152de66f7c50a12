//! The text of a workload in the fingerprints of boundary replicas and of the cache's warm state.
//!
//! Stores save these fingerprints and compare them at start-up. The names in the text are therefore
//! part of the stored format, and do not follow the names of the Rust types.

use std::fmt::Display;

use bpb_wire::{Extent, Fanout, Role};

use super::{EdgeIds, Task, TaskOptions, Workload};

/// Formats `items` as `[a, b]`.
pub(crate) fn format_list(items: impl IntoIterator<Item: Display>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    format!("[{}]", items.join(", "))
}

/// Formats `value` as `Some(value)` or `None`.
pub(crate) fn format_option(value: Option<String>) -> String {
    value.map_or("None".into(), |value| format!("Some({value})"))
}

/// Formats `fanouts` as `[AtMost(15), All]`.
pub(crate) fn format_fanouts(fanouts: &[Fanout]) -> String {
    format_list(fanouts.iter().map(|fanout| match fanout {
        Fanout::All => "All".into(),
        Fanout::AtMost(count) => format!("AtMost({count})"),
    }))
}

fn format_column(role: Role, scope: Extent) -> String {
    let role = match role {
        Role::Id => "Id",
        Role::InputIndex => "InputIndex",
        Role::Features => "Features",
        Role::Label => "Label",
        Role::Split => "Split",
        Role::SiblingSplits => "SiblingSplits",
        Role::Degree(edge_type) => &format!("Degree({edge_type})"),
        Role::Weight => "Weight",
        Role::Time => "Time",
        Role::Other => "Other",
    };
    let scope = match scope {
        Extent::Seeds => "Seeds",
        Extent::AllNodes => "AllNodes",
    };
    format!("({role}, {scope})")
}

impl TaskOptions {
    /// Returns the text that identifies these options in a fingerprint.
    pub(crate) fn format_fingerprint(&self) -> String {
        let Self { task, edge_type, type_fanouts } = self;
        let task = match task {
            Task::Node => "Node",
            Task::Link => "Link",
        };
        let edge_type = format_option(edge_type.as_ref().map(|name| format!("{name:?}")));
        let type_fanouts = format_option(type_fanouts.as_ref().map(|entries| {
            let entries = entries.0.iter();
            let entries =
                entries.map(|(name, fanouts)| format!("({name:?}, {})", format_fanouts(fanouts)));
            format!("TypeFanouts({})", format_list(entries))
        }));
        format!("Aim {{ task: {task}, edge_type: {edge_type}, type_fanouts: {type_fanouts} }}")
    }
}

impl Workload {
    /// Returns the text that identifies this workload in a fingerprint.
    pub(crate) fn format_fingerprint(&self) -> String {
        let Self { fanouts, batch_size, task_options, columns, edge_ids, slots } = self;
        let fanouts = format_fanouts(fanouts);
        let task_options = task_options.format_fingerprint();
        let columns = format_list(columns.iter().map(|&(role, scope)| format_column(role, scope)));
        let edge_ids = match edge_ids {
            EdgeIds::Never => "Never",
            EdgeIds::Possible => "Possible",
            EdgeIds::Expected => "Expected",
        };
        let slots = format_option(
            slots.as_ref().map(|range| format!("{}..={}", range.start(), range.end())),
        );
        format!(
            "Workload {{ fanouts: {fanouts}, batch_size: {batch_size}, aim: {task_options}, \
             columns: {columns}, edge_ids: {edge_ids}, slots: {slots} }}"
        )
    }
}

#[cfg(test)]
mod tests {
    use bpb_wire::EdgeTypeId;

    use super::*;

    #[test]
    fn default_workload_fingerprint_matches_stored_text() {
        let expected = "Workload { fanouts: [AtMost(15), AtMost(10), AtMost(5)], batch_size: 1024, \
            aim: Aim { task: Node, edge_type: None, type_fanouts: None }, \
            columns: [(Features, AllNodes), (Label, Seeds)], edge_ids: Possible, slots: None }";
        assert_eq!(Workload::default().format_fingerprint(), expected);
    }

    #[test]
    fn link_workload_fingerprint_matches_stored_text() {
        let workload = Workload {
            fanouts: vec![Fanout::All],
            batch_size: 8,
            task_options: TaskOptions {
                task: Task::Link,
                edge_type: Some("a\"b".into()),
                type_fanouts: Some("cites=10;writes=-1".parse().unwrap()),
            },
            columns: vec![
                (Role::Id, Extent::Seeds),
                (Role::Degree(EdgeTypeId(2)), Extent::AllNodes),
            ],
            edge_ids: EdgeIds::Expected,
            slots: Some(1..=3),
        };
        let expected = "Workload { fanouts: [All], batch_size: 8, \
            aim: Aim { task: Link, edge_type: Some(\"a\\\"b\"), \
            type_fanouts: Some(TypeFanouts([(\"cites\", [AtMost(10)]), (\"writes\", [All])])) }, \
            columns: [(Id, Seeds), (Degree(2), AllNodes)], edge_ids: Expected, slots: Some(1..=3) }";
        assert_eq!(workload.format_fingerprint(), expected);
    }
}
