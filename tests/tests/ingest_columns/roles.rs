//! The roles that ingestion assigns to a table's columns.

use super::*;

#[test]
fn columns_named_like_ids_or_labels_are_excluded_from_features() {
    let directory = create_directory();
    let rows = String::from_iter((1..4).map(|id| format!("{id},145000000000001,0,7,8,1,5,6,x\n")));
    let table = format!("id,site_id,ml_target,userId,ID2,label,paid,valid,note\n{rows}");
    directory.write("nodes.csv", &table).write("ids.csv", "id\n1\n2\n3\n");
    for arguments in [TABLES, "--edges edges.csv --nodes ids.csv --features nodes.csv"] {
        assert_eq!(directory.ingest_contents(arguments)["1"].features, [5.0, 6.0]);
        assert_eq!(get_feature_names(&directory), ["paid", "valid"]);
        assert_eq!(
            get_note(&directory, "ignored columns"),
            r#""site_id" (named like an id), "ml_target" (named like a label), "userId" (named like an id), "ID2" (named like an id), "note" (not numeric)"#
        );
        let with_feature_columns = format!("{arguments} --feature-columns valid,userId,ml_target");
        assert_eq!(directory.ingest_contents(&with_feature_columns)["1"].features, [6.0, 7.0, 0.0]);
    }
    for (options, fragment) in [
        ("--feature-columns id --id-column id", "is the id"),
        ("--feature-columns paid --label-column paid", "is a label"),
        ("--feature-columns note", "is not numeric"),
        ("--feature-columns paid --ignore-columns paid", "in both"),
    ] {
        directory
            .ingest(&format!("{TABLES} {options}"))
            .assert_error_contains(&["nodes.csv", fragment]);
    }
}

#[test]
fn column_of_a_separate_label_file_is_not_a_feature() {
    let directory = create_directory();
    directory.write("nodes.csv", "id,f,topic\n1,0.5,0\n2,1.5,1\n3,2.5,\n");
    directory.write("labels.csv", "id,topic\n2,1\n1,0\n");
    for options in ["--label-column topic", "--label-column 1", ""] {
        let contents =
            directory.ingest_contents(&format!("{TABLES} --labels labels.csv {options}"));
        assert_eq!(list_features(&contents), [0.5, 1.5, 2.5]);
        assert_eq!(list_classes(&contents), ["0", "1", ""]);
    }
    directory
        .ingest(&format!("{TABLES} --labels labels.csv --feature-columns f,topic"))
        .assert_error_contains(&["\"topic\" is a label"]);
}

#[test]
fn foreign_keys_of_a_schema_are_not_features() {
    let directory = TestDirectory::default();
    directory.write("orders.csv", "order_id,buyer,amount,tax\n1,7000000,2.5,1\n2,7000001,4.5,1\n");
    directory.write("buyers.csv", "buyer,order_id\n7000000,1\n");
    let get_features = |node_keys: &str, edge_keys: &str| {
        let schema = format!(
            "[nodes.user]\n[nodes.order]\nfile = 'orders.csv'\n{node_keys}\n[edges.'user:places:order']\n{edge_keys}\n"
        );
        directory.write("schema.toml", schema).ingest("--from schema.toml").assert_success();
        directory.inspect_node("1 --node-type order").features
    };
    for edge_keys in [
        "file = 'orders.csv'\nsource-column = 'buyer'\ndestination-column = 'order_id'",
        "file = './orders.csv'\nsource-column = 1\ndestination-column = 0",
        "file = 'buyers.csv'\nsource-column = 'buyer'",
    ] {
        assert_eq!(get_features("id-column = 'order_id'", edge_keys), json!([2.5, 1.0]));
    }
    let with_feature_columns = "feature-columns = ['tax', 'amount']";
    assert_eq!(get_features(with_feature_columns, "file = 'buyers.csv'"), json!([1.0, 2.5]));
}

#[test]
fn feature_columns_are_identified_by_name_across_files() {
    let directory = create_directory();
    directory.write("nodes/0.csv", "id,Age,vector,a\n1,10,\"[1, 2]\",x\n");
    directory.write("nodes/1.csv", "vector,b,age,id\n\"[3, 4]\",y,20,2\n");
    directory.write("nodes/2.csv", "\"[5, 6]\",z,30,3\n");
    directory.write("more.csv", "id,height\n3,0.3\n1,0.1\n2,0.2\n");
    let arguments = "--edges edges.csv --nodes nodes";
    assert!(directory.ingest(arguments).assert_success().stdout.contains("Age, vector[2]\n"));
    assert!(
        run_bpb(&directory, "inspect dataset").assert_success().stdout.contains("Age, vector[2]\n")
    );
    assert_eq!(get_note(&directory, "ignored columns"), r#""a" (not numeric), "b" (not numeric)"#);
    assert_eq!(
        list_features(&directory.ingest_contents(arguments)),
        [10.0, 1.0, 2.0, 20.0, 3.0, 4.0, 30.0, 5.0, 6.0]
    );
    let with_feature_columns =
        format!("{arguments} --features more.csv --feature-columns vector,height,age");
    assert_eq!(
        directory.ingest_contents(&with_feature_columns)["3"].features,
        [5.0, 6.0, 0.3, 30.0]
    );
    assert_eq!(get_feature_names(&directory), ["vector", "height", "Age"]);
    directory.write("nodes/2.csv", "id,weight,vector\n3,30,\"[5, 6]\"\n");
    directory.ingest(arguments).assert_error_contains(&["2.csv", "\"Age\""]);

    let header = String::from_iter((0..100).map(|column| format!(",f{column}")));
    let rows = String::from_iter((1..4).map(|id| format!("{id}{}\n", ",0".repeat(100))));
    let output = directory.write("nodes.csv", format!("id{header}\n{rows}")).ingest(TABLES);
    assert!(output.assert_success().stdout.contains("f31, ... 52 more ..., f84"));
    assert_eq!(get_feature_names(&directory).len(), 100);
}

#[test]
fn columns_are_inferred_by_position_only_if_unambiguous() {
    let directory = create_directory();
    directory.write("e.csv", "transfer_id,from_account,to_account,amount\n901,1,2,5\n902,2,3,6\n");
    for options in ["", "--source-column from_account"] {
        let arguments = format!("--edges e.csv {options}");
        directory
            .ingest(&arguments)
            .assert_error_contains(&["--source-column", "--destination-column"]);
    }
    let options = "--source-column from_account --destination-column to_account";
    assert_eq!(
        describe_edges(&directory.ingest_contents(&format!("--edges e.csv {options}"))),
        "1>2 2>3"
    );
    for table in [
        "source,from,to\n9,1,2\n9,2,3\n",
        "target,src,dst\n0,1,2\n1,2,3\n",
        "head,relation,tail\n1,7,2\n2,7,3\n",
        ":END_ID(User),:TYPE,person:START_ID(User)\n2,KNOWS,1\n3,KNOWS,2\n",
        "dst:token,src:token,rating:float\n2,1,5\n3,2,5\n",
    ] {
        let contents = directory.write("e.csv", table).ingest_contents("--edges e.csv");
        assert_eq!(describe_edges(&contents), "1>2 2>3", "{table}");
    }
    directory.write("e.csv", "fan,idol\n1,2\n").write("f.csv", "idol,fan\n3,2\n");
    assert_eq!(describe_edges(&directory.ingest_contents("--edges e.csv f.csv")), "1>2 2>3");
    directory.write("e.csv", "item_id:token,user_id:token,weight:float\n2,1,0.5\n");
    let options = "--source-column user_id --destination-column item_id";
    assert_eq!(
        describe_edges(&directory.ingest_contents(&format!("--edges e.csv {options}"))),
        "1>2"
    );
    assert_eq!(directory.inspect_dataset().edge_types[0].columns[1].name, "weight");

    directory.write("nodes.csv", "rank,user,f\n3,1,0.5\n1,2,1.5\n2,3,2.5\n");
    directory.ingest(TABLES).assert_error_contains(&["nodes.csv", "--id-column"]);
    assert_eq!(
        directory.ingest_contents(&format!("{TABLES} --id-column user"))["1"].features,
        [3.0, 0.5]
    );
    directory.write("nodes.csv", "rank:int,person:ID(Person),f\n3,1,0.5\n1,2,1.5\n2,3,2.5\n");
    assert_eq!(directory.ingest_contents(TABLES)["1"].features, [3.0, 0.5]);
    directory.write("labels.csv", "id,topic,confidence\n1,0,0.5\n");
    directory
        .ingest("--edges edges.csv --labels labels.csv")
        .assert_error_contains(&["--label-column"]);
}

#[test]
fn two_wide_rows_require_an_explicit_edge_layout() {
    let directory = TestDirectory::default();
    for table in [
        "1 2 3 4\n2 3 4 1\n",
        "# edge_index\n1.0e+00,2.0e+00,3.0e+00,4.0e+00\r\n2.0e+00,3.0e+00,4.0e+00,1.0e+00\r\n",
        ",0,1,2,3\n0,1,2,3,4\n1,2,3,4,1\n",
        "0,1,2,3\n1,2,3,4\n2,3,4,1\n",
    ] {
        directory
            .write("e.txt", table)
            .ingest("--edges e.txt")
            .assert_error_contains(&["--edge-layout"]);
        let contents = directory.ingest_contents("--edges e.txt --edge-layout columns");
        assert_eq!(describe_edges(&contents), "4>1 1>2 2>3 3>4", "{table}");
    }
    directory.write("e.txt", "1 2 9\n2 3 9\n");
    assert_eq!(
        describe_edges(&directory.ingest_contents("--edges e.txt --edge-layout rows")),
        "1>2 2>3"
    );
    for (table, fragment) in [("1 2 3\n2 3\n", "differ in length"), ("1 2\n2 3\n3 4\n", "two rows")]
    {
        directory.write("e.txt", table);
        directory
            .ingest("--edges e.txt --edge-layout columns")
            .assert_error_contains(&["e.txt", fragment]);
    }

    // Each row is longer than a block of text.
    let format_row = |offset| {
        String::from_iter((0..120_000).map(|edge| format!("{} ", 1000 + (edge + offset) % 500)))
    };
    directory.write("e.txt", format!("{}\n{}\n", format_row(0), format_row(1)));
    directory.ingest("--edges e.txt").assert_error_contains(&["--edge-layout"]);
    let contents = directory.ingest_contents("--edges e.txt --edge-layout columns");
    assert_eq!(contents["1001"].in_neighbors, ["1000"; 240]);
}

#[test]
fn networkx_attribute_dictionaries_are_columns() {
    let directory = TestDirectory::default();
    directory.write("e.txt", "source,target,weight\n1,2,3\n2,3,0.5\n");
    directory.ingest("--edges e.txt").assert_success();
    let read_checksums = || ManifestFile::read(&directory.path("dataset")).dataset.files;
    let expected = read_checksums();
    for table in [
        "1 2 {'weight': 3, 'a': 1}\n2 3 {'a': 'x, y', 'b': [1, 2], 'weight': np.float64(0.5)}\n",
        "# comment\n1,2,{\"weight\": 3}\r\n2,3,{\"weight\": 0.5}\r\n",
    ] {
        directory.write("e.txt", table).ingest("--edges e.txt").assert_success();
        assert_eq!(read_checksums(), expected, "{table}");
    }
    for table in ["1 2 {}\n2 3 {}\n", "1 2 {}\n2 3 {'a': 1, 'b': 2}\n"] {
        assert_eq!(
            describe_edges(&directory.write("e.txt", table).ingest_contents("--edges e.txt")),
            "1>2 2>3"
        );
    }
}

#[test]
fn unread_columns_of_every_file_are_listed() {
    let directory = create_directory();
    directory.write("e.csv", "src,dst,a\n1,2,0\n").write("f.csv", "src,dst,b,a\n2,3,0,0\n");
    directory.write("y.csv", "id,label,c\n1,0,0\n").write("train.csv", "id,d\n1,x\n");
    directory.ingest("--edges e.csv f.csv --labels y.csv --train train.csv").assert_success();
    assert_eq!(get_note(&directory, "unread edge columns"), r#""a", "b""#);
    assert_eq!(get_note(&directory, "unread label table columns"), r#""c""#);
    assert_eq!(get_note(&directory, "unread split columns"), r#""d""#);
}

#[test]
fn column_options_are_applied_or_rejected() {
    let directory = create_directory();
    directory.write("nodes.csv", "id,f\n1,1\n2,2\n3,3\n").write("x.csv", "g,h\n4,7\n5,8\n6,9\n");
    let tables = format!("{TABLES} --features x.csv");
    assert_eq!(
        directory.ingest_contents(&format!("{tables} --ignore-columns g"))["1"].features,
        [1.0, 7.0]
    );
    for flag in ["--id-column", "--label-column", "--feature-columns", "--ignore-columns"] {
        for arguments in [TABLES, &tables] {
            directory
                .ingest(&format!("{arguments} {flag} typo"))
                .assert_error_contains(&["\"typo\"", flag]);
        }
    }
    write_npy(directory.path("y.npy"), &[3], &[0i64, 1, 0]);
    directory
        .ingest(&format!("{TABLES} --labels y.npy --label-column f"))
        .assert_error_contains(&["--label-column"]);

    write_npy(directory.path("e.npy"), &[2, 1], &[0i64, 1]);
    write_npy(directory.path("x.npy"), &[2, 3], &[1f32, 2.0, 3.0, 4.0, 5.0, 6.0]);
    let contents = directory
        .ingest_contents("--edges e.npy --source-column 1 --features x.npy --feature-columns 2,0");
    assert_eq!(describe_edges(&contents), "1>0");
    assert_eq!(list_features(&contents), [3.0, 1.0, 6.0, 4.0]);
    for (options, fragment) in [
        ("--source-column src", "no column \"src\""),
        ("--weight-column 1", "--weight-column"),
        ("--source-column 0 --destination-column 0", "both column 0"),
        ("--features x.npy --ignore-columns f", "--ignore-columns"),
    ] {
        directory.ingest(&format!("--edges e.npy {options}")).assert_error_contains(&[fragment]);
    }
}

#[test]
fn column_that_equals_the_labels_of_another_file_is_not_a_feature() {
    let directory = TestDirectory::default();
    let nodes =
        (0..40).map(|node| format!("{node},{},{},{node}.5\n", node % 4, node % 4 + node / 39));
    directory.write("nodes.csv", "id,topic,near,size\n".to_owned() + &String::from_iter(nodes));
    directory.write("edges.csv", "src,dst\n0,1\n");
    bpb_tests::write_npy(
        directory.path("labels.npy"),
        &[40],
        &Vec::from_iter((0..40i64).map(|node| node % 4)),
    );
    let get_features = |options: &str| {
        directory
            .ingest(&format!("--edges edges.csv --nodes nodes.csv --labels labels.npy {options}"))
            .assert_success();
        directory.inspect_node("39").features.to_string()
    };
    assert_eq!(get_features(""), "[4.0,39.5]");
    assert_eq!(get_features("--feature-columns topic"), "[3.0]");
}
