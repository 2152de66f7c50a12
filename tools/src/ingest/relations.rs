//! Processes all edge types together: matches reverse types, assigns splits, and builds the
//! partitioner's undirected graph.

use anyhow::{Result, ensure};
use bpb_tabular::parallel::map_in_order;
use bpb_wire::EdgeTypeId;

use super::link_splits::{ListedPairs, add_listed_edges, add_sibling_splits, assign_listed_splits};
use super::relation::Relation;
use super::reverse_edges::add_reverses;
use crate::input::{EdgeInput, NodePair, Notes, choose_scale};
use crate::partition::{EdgeStorage, Graph};
use crate::spill::{Buckets, Runs, Spool, Workspace, group_by_key};

/// Sets `reverse` in each pair of input relations that are each other's reverses.
fn find_reverses(relations: &mut [Relation], edge_inputs: &[EdgeInput]) -> Result<()> {
    let edge_types = EdgeTypeId::range(edge_inputs.len());
    for (a, b) in edge_types.flat_map(|a| EdgeTypeId::range(a.index()).map(move |b| (a, b))) {
        let first = &relations[a];
        let second = &relations[b];
        if first.reverse.or(second.reverse).is_none()
            && (first.is_reverse_of(second) || second.is_reverse_of(first))
        {
            let [has_times, other_has_times] =
                [a, b].map(|edge_type| edge_inputs[edge_type].attributes.times.is_some());
            ensure!(
                has_times == other_has_times,
                "the edge types {:?} and {:?} are each other's reverses, but only one has times",
                first.name,
                second.name
            );
            let splits = edge_inputs[a].split.zip(edge_inputs[b].split);
            ensure!(
                splits.is_none_or(|(split, other_split)| split == other_split),
                "the edge types {:?} and {:?} are each other's reverses, but have different splits",
                first.name,
                second.name
            );
            (relations[a].reverse, relations[b].reverse) = (Some(b), Some(a));
        }
    }
    Ok(())
}

/// Adds attribute rows, splits and reverse edges to `relations`, and records the decisions in
/// `notes`. `edge_inputs` corresponds to `relations`, and `node_counts` has each node type's size.
pub fn finalize_relations(
    relations: &mut Vec<Relation>,
    edge_inputs: Vec<EdgeInput>,
    node_counts: &[usize],
    notes: &mut Notes,
    workspace: Workspace<'_>,
) -> Result<()> {
    find_reverses(relations, &edge_inputs)?;
    let is_heterogeneous = node_counts.len() > 1 || edge_inputs.len() > 1;
    let mut add_note = |edge_type: EdgeTypeId, topic: &str, text: String| {
        let name = &edge_inputs[edge_type].name;
        notes.insert(if is_heterogeneous { format!("{name} {topic}") } else { topic.into() }, text);
    };
    let times =
        Vec::from_iter(edge_inputs.iter().filter_map(|input| input.attributes.times.as_ref()));
    let time_scale = choose_scale(&times)?;
    let were_symmetric =
        Vec::from_iter(relations.iter().map(|relation| relation.stats.is_symmetric()));

    for (edge_type, input) in EdgeTypeId::enumerate(&edge_inputs) {
        let relation = &mut relations[edge_type];
        // An edge and its reverse share a split, so the first of the two types defines the rule.
        let primary_type = relation.reverse.map_or(edge_type, |reverse| reverse.min(edge_type));
        let split = input.split.or(relation.reverse.and_then(|reverse| edge_inputs[reverse].split));
        let rule =
            split.map(|split| split.create_rule(&edge_inputs[primary_type].attributes, time_scale));
        relation.split_rule = rule.transpose()?;
        relation.inputs.clone_from(&input.attributes.inputs);
        input.attributes.attach_to(
            &mut relation.edges,
            time_scale,
            relation.split_rule,
            workspace,
        )?;
        if let Some(split) = split {
            if primary_type == edge_type {
                split.check_counts(relation)?;
            }
            let [_, train, valid, test] = relation.edges.layout.split_counts;
            let rule = format!("{}, {:?}", split.method.as_str(), split.fractions);
            add_note(
                edge_type,
                "edge split",
                format!("{rule}: {train}, {valid} and {test} of the input's edges"),
            );
        }
        if let Some((symbol, _)) = time_scale.unit.and_then(|unit| unit.describe_tick())
            && input.attributes.times.is_some()
        {
            add_note(edge_type, "times", format!("timestamps, stored as {symbol} since 1970"));
        }
    }

    for edge_type in EdgeTypeId::range(edge_inputs.len()) {
        let members = Vec::from_iter([edge_type].into_iter().chain(relations[edge_type].reverse));
        let listed = Vec::from_iter(members.iter().flat_map(|&member| {
            let input = &edge_inputs[member];
            input.attributes.listed_splits.iter().map(move |(split, list)| ListedPairs {
                split: *split,
                list,
                edge_type: member,
                node_types: input.endpoint_types,
            })
        }));
        if listed.is_empty() || !members.is_sorted() {
            continue;
        }
        if relations[edge_type].split_rule.is_some() {
            add_note(
                edge_type,
                "unused link splits",
                "--edge-split replaces those of the input".into(),
            );
            continue;
        }
        let added_count = add_listed_edges(relations, &members, &listed, workspace)?;
        assign_listed_splits(relations, &members, &listed, workspace)?;
        for &member in members.iter().filter(|_| added_count > 0) {
            relations[member].update_stats(node_counts)?;
        }
        add_note(
            edge_type,
            "edge split",
            format!("as listed; {added_count} listed pairs were added as edges"),
        );
    }

    for (edge_type, input) in EdgeTypeId::enumerate(&edge_inputs) {
        let next_type = EdgeTypeId::new(relations.len());
        let relation = &mut relations[edge_type];
        // With times, an edge's reverse must also have its time.
        let has_times = input.attributes.times.is_some();
        let is_symmetric = relation.stats.is_symmetric() && !has_times;
        // Pairs that were added to a symmetric type need their reverses too.
        let is_undirected = input.is_undirected || (were_symmetric[edge_type] && !has_times);
        let direction = if is_symmetric || relation.reverse.is_some() {
            relation.reverse.get_or_insert(edge_type);
            "every edge has its reverse".into()
        } else if !is_undirected {
            "directed: messages flow from source to destination; --undirected adds reverses".into()
        } else if relation.stats.is_within_type {
            let added_count = add_reverses(&mut relation.edges, &relation.stats, workspace)?;
            relation.update_stats(node_counts)?;
            relation.reverse = Some(edge_type);
            format!("undirected: {added_count} missing reverses were added")
        } else {
            let mut reversed = Relation {
                reverse: Some(edge_type),
                split_rule: relation.split_rule,
                inputs: relation.inputs.clone(),
                ..Relation::new(
                    format!("rev_{}", input.name),
                    [input.endpoint_types[1], input.endpoint_types[0]],
                    relation.edges.create_reversed(workspace)?,
                    node_counts,
                )?
            };
            reversed.stats.skipped_count = 0;
            relation.reverse = Some(next_type);
            format!("undirected: its reverses are {}", relations.push_mut(reversed).name)
        };
        add_note(edge_type, "direction", direction);
    }
    add_sibling_splits(relations, workspace)
}

/// Builds the partitioner's graph, in which the nodes of type `t` start at `type_offsets[t]`.
/// Edges within two hops of a training node have double weight, as in BGL, because sampling
/// traverses them most often.
pub fn build_undirected_graph(
    relations: &[Relation],
    type_offsets: &[usize],
    is_training: impl Fn(usize) -> bool + Sync,
    workspace: Workspace<'_>,
) -> Result<Graph> {
    let node_count = type_offsets[type_offsets.len() - 1];
    let is_mirrored = |relation: &Relation| match relation.stats.is_within_type {
        true => relation.stats.is_symmetric(),
        false => {
            relation.reverse.is_some_and(|reverse| relation.is_transpose_of(&relations[reverse]))
        }
    };
    // Before the prefix sum, `offsets[node + 1]` holds the degree of `node`.
    let mut offsets = vec![0; node_count + 1];
    for relation @ Relation { stats, endpoint_types, .. } in relations {
        let is_counted = [stats.is_within_type || !is_mirrored(relation), !stats.is_within_type];
        for (endpoint, degrees) in [&stats.undirected_degrees, &stats.in_degrees]
            .into_iter()
            .enumerate()
            .filter(|(endpoint, _)| is_counted[*endpoint])
        {
            for (count, &degree) in
                offsets[type_offsets[endpoint_types[endpoint]] + 1..].iter_mut().zip(degrees)
            {
                *count += u64::from(degree);
            }
        }
    }
    let buckets = Buckets::new(
        &[0, node_count as u64],
        workspace.get_chunk_len(size_of::<NodePair>()),
        |node| offsets[node + 1] as usize,
    )?;
    for node in 0..node_count {
        offsets[node + 1] += offsets[node];
    }
    let runs = Runs::new(workspace.scratch_directory, &buckets, size_of::<NodePair>())?;
    let mut input_offset = 0;
    for relation in relations {
        let bases = relation.endpoint_types.map(|node_type| type_offsets[node_type] as u32);
        let is_mirrored = is_mirrored(relation);
        relation.edges.sort_into_runs(
            "grouping edges",
            input_offset,
            &runs,
            None,
            workspace,
            |pair, _, buffer| {
                let source = bases[0] + pair[0];
                let destination = bases[1] + pair[1];
                if source != destination {
                    buffer.push(buckets.get_bucket_index(destination), [source, destination]);
                    if !is_mirrored {
                        buffer.push(buckets.get_bucket_index(source), [destination, source]);
                    }
                }
            },
        )?;
        input_offset += relation.edges.len();
    }

    let mut targets = Spool::new(workspace.scratch_directory)?;
    let mut is_near_training = Vec::with_capacity(node_count);
    let group_bucket = |bucket| {
        let bucket_nodes = buckets.get_node_range(bucket);
        let (starts, targets) = group_by_key(
            &runs.read_bucket::<NodePair>(bucket)?,
            bucket_nodes.len(),
            |pair| pair[1] as usize - bucket_nodes.start,
            |_, pair| pair[0],
        );
        let is_near = |(node, bounds): (usize, &[usize])| {
            is_training(node)
                || targets[bounds[0]..bounds[1]].iter().any(|&target| is_training(target as usize))
        };
        Ok((Vec::from_iter(bucket_nodes.zip(starts.windows(2)).map(is_near)), targets))
    };
    map_in_order(0..buckets.len(), group_bucket, |(bucket_is_near, bucket_targets)| {
        is_near_training.extend(bucket_is_near);
        targets.append(&bucket_targets)
    })?;

    let mut loads =
        Vec::from_iter((0..node_count).map(|node| [0.0, 1.0, is_training(node).into()]));
    for Relation { stats, endpoint_types, .. } in relations {
        for (load, &edges) in
            loads[type_offsets[endpoint_types[1]]..].iter_mut().zip(&stats.in_degrees)
        {
            load[0] += edges as f32;
        }
    }
    Ok(Graph { loads, offsets, edges: EdgeStorage::Input { targets, near: is_near_training } })
}
