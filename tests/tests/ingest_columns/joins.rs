//! Joining tables by their ids.

use super::*;

#[test]
fn feature_tables_are_joined_by_id() {
    let directory = create_directory();
    directory.write("nodes.csv", "user_id\n1\n2\n3\n");
    let arguments = format!("{TABLES} --id-column user_id --features x.csv");
    for table in [
        "user_id,f\n3,3.5\n1,1.5\n2,2.5\n",
        "f,id\n2.5,2.0\n3.5,3.0\n1.5,1.0\n",
        "member_id,f\n3,3.5\n1,1.5\n2,2.5\n",
        ",f\n3,3.5\n1,1.5\n2,2.5\n",
        ",f\n0,1.5\n1,2.5\n2,3.5\n",
        "\"\",\"f\"\n\"1\",1.5\n\"2\",2.5\n\"3\",3.5\n",
    ] {
        let contents = directory.write("x.csv", table).ingest_contents(&arguments);
        assert_eq!(list_features(&contents), [1.5, 2.5, 3.5], "{table}");
    }
    for (table, fragment) in [
        ("user_id,f\n3,1\n1,1\n", "no row for node 2"),
        ("user_id,f\n3,1\n1,1\n3,1\n", "duplicate node id 3"),
        ("user_id,f\n3,1\n1,1\n4,1\n", "node 4 is not in"),
        ("a_id,b_id,f\n1,1,1\n2,2,1\n3,3,1\n", "--id-column"),
    ] {
        directory
            .write("x.csv", table)
            .ingest(&arguments)
            .assert_error_contains(&["x.csv", fragment]);
    }
    directory.write("x.csv", "user_id,label,split\n3,c,test\n1,a,train\n2,b,valid\n");
    let contents = directory.ingest_contents(&arguments);
    assert_eq!(list_classes(&contents), ["a", "b", "c"]);
    assert_eq!(Vec::from_iter(contents.values().map(|node| node.split)), [1, 2, 3]);

    // Ids under an unknown name are found by their values.
    let arguments = format!("{TABLES} --features x.csv");
    directory.write("nodes.csv", "id\n1\n2\n3\n4\n");
    directory.write("x.csv", "user,f\n4,4.5\n3,3.5\n1,1.5\n2,2.5\n");
    directory
        .ingest(&arguments)
        .assert_error_contains(&["column \"user\" contains node ids", "--id-column"]);
    let contents = directory.ingest_contents(&format!("{arguments} --id-column user"));
    assert_eq!(list_features(&contents), [1.5, 2.5, 3.5, 4.5]);
    directory.write("nodes.csv", "id\na\nb\nc\n").write("edges.csv", "src,dst\na,b\n");
    directory.write("x.csv", "c 3.5\na 1.5\nb 2.5\n");
    assert_eq!(list_features(&directory.ingest_contents(&arguments)), [1.5, 2.5, 3.5]);
}

#[test]
fn label_split_and_assignment_tables_are_joined_by_id() {
    let directory = create_directory();
    directory.write("nodes.csv", "id\n1\n2\n3\n");
    for table in [
        "label,user\nc,3\na,1\nb,2\n",
        "note,user_id,label\nx,3,c\nx,1,a\nx,2,b\n",
        ",topic\n3,c\n1,a\n2,b\n",
    ] {
        let contents =
            directory.write("y.csv", table).ingest_contents(&format!("{TABLES} --labels y.csv"));
        assert_eq!(list_classes(&contents), ["a", "b", "c"], "{table}");
    }
    directory.write("y.csv", "3,2\n1,0\n2,1\n").write(
        "schema.toml",
        "[nodes.node]\nfile = 'nodes.csv'\nlabels = 'y.csv'\n[edges.'node:edge:node']\nfile = 'edges.csv'",
    );
    assert_eq!(list_classes(&directory.ingest_contents("--from schema.toml")), ["0", "1", "2"]);

    let arguments = format!("{TABLES} --train train.csv");
    for table in [
        "id,train_mask\n3,True\n1,False\n2,False\n",
        "split,user_id\ntrain,3\ntest,1\n",
        ",0\n3,True\n1,False\n2,False\n",
        ",user\n7,3\n",
        "id,label\n3,0\n",
    ] {
        let contents = directory.write("train.csv", table).ingest_contents(&arguments);
        assert_eq!(Vec::from_iter(contents.values().map(|node| node.split)), [0, 0, 1], "{table}");
    }
    directory
        .write("train.csv", "id,chosen\n3,1\n1,0\n")
        .ingest(&arguments)
        .assert_error_contains(&["\"mask\""]);

    let get_content_hash = |table: &str| {
        directory
            .write("p.csv", table)
            .ingest(&format!("{TABLES} --assignment p.csv"))
            .assert_success();
        directory.inspect_dataset().content_hash
    };
    let expected = get_content_hash("0\n0\n1\n");
    assert_eq!(get_content_hash("part,id\n1,3\n0,1\n0,2\n"), expected);
    assert_eq!(get_content_hash(",part\n3,1\n1,0\n2,0\n"), expected);
}

#[test]
fn pandas_index_is_used_as_the_node_id() {
    let directory = create_directory();
    let build_range = |name: Value, start: i64, stop: i64, step: i64| json!({"kind": "range", "name": name, "start": start, "stop": stop, "step": step});
    let columns =
        || vec![("age", build_integers(&[3, 1, 2])), ("f", build_floats(&[0.5, 1.5, 2.5]))];
    let with_index = |name| [columns(), vec![(name, build_integers(&[3, 2, 1]))]].concat();
    directory.write("nodes.csv", "id\n2\n1\n3\n");
    for (index, columns, expected) in [
        (build_range(json!("id"), 1, 4, 1), columns(), [3.0, 0.5]),
        (build_range(Value::Null, 1, 4, 1), columns(), [3.0, 0.5]),
        (build_range(json!("paper"), 3, 0, -1), columns(), [2.0, 2.5]),
        (json!("paper"), with_index("paper"), [2.0, 2.5]),
        (json!("__index_level_0__"), with_index("__index_level_0__"), [2.0, 2.5]),
    ] {
        write_dataframe(&directory, "x.parquet", index.clone(), columns);
        for option in ["--nodes", "--nodes nodes.csv --features"] {
            let contents =
                directory.ingest_contents(&format!("--edges edges.csv {option} x.parquet"));
            assert_eq!(contents["1"].features, expected, "{index} {option}");
        }
    }
    write_dataframe(&directory, "x.parquet", build_range(Value::Null, 0, 3, 1), columns());
    assert_eq!(
        directory.ingest_contents(&format!("{TABLES} --features x.parquet"))["1"].features,
        [1.0, 1.5]
    );
    write_dataframe(
        &directory,
        "x.parquet",
        build_range(json!("id"), 1, 4, 1),
        vec![("f", build_floats(&[0.5; 3]))],
    );
    let contents =
        directory.ingest_contents("--edges edges.csv --nodes x.parquet --ignore-columns -1");
    assert_eq!(describe_edges(&contents), "1>2 2>3");
    assert!(list_features(&contents).is_empty());

    directory.write("nodes.csv", ",age,f\n3,3,0.5\n2,1,1.5\n1,2,2.5\n");
    assert_eq!(directory.ingest_contents(TABLES)["1"].features, [2.0, 2.5]);
    directory.write("nodes.csv", ",user_id,f\n3,3,0.5\n2,1,1.5\n1,2,2.5\n");
    directory.ingest(TABLES).assert_error_contains(&["--id-column"]);
}
