//! A heterogeneous graph as CSV tables: users buy items and follow each other, with timestamps.

use std::fmt::Write;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::TestDirectory;

/// An edge under the user's ids.
#[derive(Clone, Copy, Debug)]
pub struct InputEdge {
    /// The source and the destination.
    pub endpoints: [u64; 2],
    /// The timestamp.
    pub time: f64,
    /// The sampling weight.
    pub weight: f32,
}

/// A temporary directory with the tables of a heterogeneous graph and their schema, `shop.toml`.
pub struct HeteroFixture {
    /// The directory that contains the files.
    pub directory: TestDirectory,
    /// The rows of `buys.csv`.
    pub buys: Vec<InputEdge>,
    /// The rows of `follows.csv`.
    pub follows: Vec<InputEdge>,
}

impl HeteroFixture {
    /// The first item id. User ids start at 0.
    pub const FIRST_ITEM_ID: u64 = 1_000_000;
    /// The contents of `shop.toml`.
    pub const SCHEMA: &str = "[nodes.user]\nfile = 'users.csv'\n[nodes.item]\nfile = 'items.csv'\n\
        [edges.'user:buys:item']\nfile = 'buys.csv'\nundirected = true\n\
        [edges.'user:follows:user']\nfile = 'follows.csv'\n";

    /// Writes a graph with hubs, duplicate edges, equal timestamps and self-loops.
    ///
    /// An edge's features are its row index and 1. A user's label is the parity of the items that
    /// it buys, which only the items' features reveal.
    pub fn new(user_count: u64, seed: u64) -> Self {
        let directory = TestDirectory::default();
        let item_count = user_count / 2;
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut write_edges =
            |name: &str, count: u64, pick_destination: &dyn Fn(u64, f64) -> u64| {
                let mut text = "source,target,time,weight,feat\n".to_owned();
                let mut edges = Vec::<InputEdge>::new();
                for index in 0..count {
                    let user = rng.random_range(0..user_count);
                    let endpoints = match edges.last().filter(|_| index % 7 == 0) {
                        Some(previous) if name == "follows.csv" && index % 2 == 0 => {
                            [previous.endpoints[1], previous.endpoints[0]]
                        }
                        Some(previous) => previous.endpoints,
                        None => {
                            // Unlike `powi`, multiplication rounds identically on every platform.
                            let uniform = rng.random::<f64>();
                            [user, pick_destination(user, uniform * uniform * uniform)]
                        }
                    };
                    let InputEdge { time, weight, .. } = *edges.push_mut(InputEdge {
                        endpoints,
                        time: rng.random_range(-50..200).into(),
                        weight: rng.random_range(0..4u8).into(),
                    });
                    writeln!(
                        text,
                        "{},{},{time},{weight},\"{index}, 1\"",
                        endpoints[0], endpoints[1]
                    )
                    .unwrap();
                }
                directory.write(name, text);
                edges
            };
        let buys = write_edges("buys.csv", 6 * user_count, &|user, quantile| {
            Self::FIRST_ITEM_ID + 2 * (quantile * (item_count / 2) as f64) as u64 + user % 2
        });
        let follows = write_edges("follows.csv", 3 * user_count, &|_, quantile| {
            (quantile * user_count as f64) as u64
        });
        let get_split = |user: u64| ["train", "train", "valid", "test", "train"][user as usize % 5];
        let format_user = |user| format!("{user},{},{},{}\n", user % 2, get_split(user), user % 3);
        let format_item = |item| {
            format!("{},{},{},{}\n", Self::FIRST_ITEM_ID + item, item % 2, 1 - item % 2, item % 5)
        };
        directory.write(
            "users.csv",
            "id,label,split,a\n".to_owned() + &String::from_iter((0..user_count).map(format_user)),
        );
        directory.write(
            "items.csv",
            "id,a,b,c\n".to_owned() + &String::from_iter((0..item_count).map(format_item)),
        );
        directory.write("shop.toml", Self::SCHEMA);
        Self { directory, buys, follows }
    }

    /// Ingests the graph to `dataset/` with `options`, and asserts success.
    pub fn ingest(self, options: &str) -> Self {
        self.directory.ingest(&format!("--from shop.toml {options}")).assert_success();
        self
    }
}
