//! Conventional column names. Matching ignores letter case, spaces and punctuation.

/// Names of a node id column.
pub const ID: &[&str] =
    &["id", "nodeid", "node", "nid", "vertexid", "vertex", "nodeidx", "nodeindex"];
/// Names of a label column.
pub const LABEL: &[&str] = &["label", "labels", "class", "target"];
/// Names of a mask column that does not specify its split.
pub const MASK: &[&str] = &["mask"];
/// Names of a column of split names.
pub const SPLIT: &[&str] = &["split"];
/// Names of an edge time column.
pub const TIME: &[&str] = &["time", "timestamp", "edgetime", "datetime", "date", "ts"];
/// Names of an edge weight column.
pub const WEIGHT: &[&str] = &["weight", "edgeweight"];
/// Names of an edge feature column.
pub const EDGE_FEATURES: &[&str] = &["feat", "features", "edgefeat", "edgeattr"];
/// Names of a source node column.
pub const SOURCE: &[&str] = &[
    "source",
    "src",
    "from",
    "sourceid",
    "srcid",
    "fromid",
    "fromnodeid",
    "sourcenode",
    "startid",
    "node1",
    "id1",
];
/// Names of a destination node column.
pub const DESTINATION: &[&str] = &[
    "target",
    "destination",
    "dst",
    "dest",
    "to",
    "targetid",
    "destinationid",
    "dstid",
    "destid",
    "toid",
    "tonodeid",
    "targetnode",
    "endid",
    "node2",
    "id2",
];

/// Pairs of source and destination names, by priority. A complete pair outranks the single names,
/// since `source` and `target` also name a row's provenance and its label.
pub const ENDPOINT_PAIRS: &[[&str; 2]] = &[
    ["src", "dst"],
    ["source", "destination"],
    ["source", "target"],
    ["src", "dest"],
    ["from", "to"],
    ["sourceid", "targetid"],
    ["sourceid", "destinationid"],
    ["srcid", "dstid"],
    ["fromid", "toid"],
    ["fromnodeid", "tonodeid"],
    ["startid", "endid"],
    ["sourcenode", "targetnode"],
    ["node1", "node2"],
    ["id1", "id2"],
    ["src", "tgt"],
    ["src", "trg"],
    ["srcnode", "dstnode"],
    ["fromnode", "tonode"],
    ["startnode", "endnode"],
    ["sourcenodeid", "targetnodeid"],
    ["head", "tail"],
    ["headid", "tailid"],
    ["u", "v"],
    ["sender", "receiver"],
    ["sender", "recipient"],
    ["citing", "cited"],
    ["fromaddress", "toaddress"],
    ["sourcesubreddit", "targetsubreddit"],
    ["numericid1", "numericid2"],
    ["txid1", "txid2"],
    ["protein1", "protein2"],
];
/// The start of the name that pandas gives an unnamed index level in Parquet.
pub const INDEX_PREFIX: &str = "__index_level_";

/// Keys whose names have no word boundary before `id`.
const KEYS: &[&str] = &[
    "index",
    "idx",
    "uid",
    "userid",
    "itemid",
    "movieid",
    "productid",
    "customerid",
    "orderid",
    "accountid",
    "paperid",
    "authorid",
    "graphid",
    "edgeid",
    "rowid",
];
const KEY_WORDS: &[&str] = &["id", "ids", "uuid", "guid"];
const LABEL_WORDS: &[&str] = &["label", "labels", "target", "targets"];
/// Neo4j's annotations that give a column's role, as in `movieId:ID`.
const ROLE_ANNOTATIONS: &[&str] = &["id", "startid", "endid", "label"];
/// RecBole's and Neo4j's annotations that give a column's type, as in `weight:float`.
const TYPE_ANNOTATIONS: &[&str] = &[
    "token",
    "tokenseq",
    "float",
    "floatseq",
    "float32",
    "float64",
    "double",
    "int",
    "int32",
    "int64",
    "integer",
    "long",
    "short",
    "byte",
    "bool",
    "boolean",
    "char",
    "str",
    "string",
    "date",
    "datetime",
    "localdatetime",
    "timestamp",
];

fn normalize_name(name: &[u8]) -> impl Iterator<Item = u8> {
    name.iter()
        .filter(|byte| !byte.is_ascii() || byte.is_ascii_alphanumeric())
        .map(u8::to_ascii_lowercase)
}

fn matches_any(name: &[u8], names: &[&str]) -> bool {
    normalize_name(name).next().is_some()
        && names.iter().any(|other| normalize_name(name).eq(normalize_name(other.as_bytes())))
}

/// Splits `movieId:ID(Movie)` into `movieId` and `ID`. A type annotation is only removed.
fn split_annotation(name: &[u8]) -> (&[u8], &[u8]) {
    let unqualified = name.split(|byte| b"({".contains(byte)).next().unwrap_or(name);
    let Some(colon) = memchr::memrchr(b':', unqualified) else { return (name, &[]) };
    match &unqualified[colon + 1..] {
        role if matches_any(role, ROLE_ANNOTATIONS) => (&name[..colon], role),
        data_type if matches_any(data_type, TYPE_ANNOTATIONS) => (&name[..colon], &[]),
        _ => (name, &[]),
    }
}

/// Returns whether `name` is one of `names`, with or without an annotation, or has one as its role.
pub fn matches_name(name: &[u8], names: &[&str]) -> bool {
    matches_any(name, names)
        || (name.contains(&b':') && {
            let (base, role) = split_annotation(name);
            matches_any(base, names) || matches_any(role, names)
        })
}

/// Whether one of `words` is in `name`, delimited by punctuation, digits or camel case.
fn has_word(name: &str, words: &[&str]) -> bool {
    let is_same_word = |left: &u8, right: &u8| {
        let is_letter = |byte: &u8| byte.is_ascii_alphabetic() || !byte.is_ascii();
        is_letter(left)
            && is_letter(right)
            && !(left.is_ascii_lowercase() && right.is_ascii_uppercase())
    };
    name.as_bytes().chunk_by(is_same_word).any(|word| matches_any(word, words))
}

/// Whether a column is named like an id or a foreign key: `site_id` or `userId`, but not `paid`.
pub fn is_key_like(name: &str) -> bool {
    has_word(name, KEY_WORDS)
        || matches_name(name.as_bytes(), ID)
        || matches_name(name.as_bytes(), KEYS)
}

/// Whether a column is named like a label, as `ml_target` is.
pub fn is_label_like(name: &str) -> bool {
    has_word(name, LABEL_WORDS) || matches_name(name.as_bytes(), &["class", "ytrue", "groundtruth"])
}

/// Returns whether `name` is more likely to occur in a header than in a data row.
pub fn is_known_column_name(name: &[u8]) -> bool {
    [ID, LABEL, SPLIT, SOURCE, DESTINATION].iter().any(|names| matches_name(name, names))
}

/// Returns whether `name` is what pandas or R calls a saved index that has no name.
pub fn is_unnamed_index(name: &str) -> bool {
    name.is_empty() || name.starts_with("Unnamed: ") || name.starts_with(INDEX_PREFIX)
}
