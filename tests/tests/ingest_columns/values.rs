//! Ids, numbers and dates are read exactly, or rejected.

use super::*;

#[test]
fn ids_with_stray_syntax_are_rejected() {
    let directory = TestDirectory::default();
    for table in [
        "(1, 2)\n(2, 3)\n",
        "[1;2]\n[2;3]\n",
        "[[0 1]\n [1 2]]\n",
        "('a', 'b')\n('b', 'c')\n",
        "'a','b'\n'b','c'\n",
        "a,b\n{\"src\":1,\"dst\":2}\n",
    ] {
        directory.write("e.txt", table);
        directory
            .ingest("--edges e.txt --header no")
            .assert_error_contains(&["e.txt, line", "stray"]);
    }
    directory.write("e.txt", "src\tdst\nMercury_(planet)\t(0, 1)\n");
    assert_eq!(
        describe_edges(&directory.ingest_contents("--edges e.txt")),
        "Mercury_(planet)>(0, 1)"
    );
    directory.write("edges.csv", "src,dst\n:),a\n").write("nodes.csv", "id\n:)\na\n");
    assert_eq!(describe_edges(&directory.ingest_contents(TABLES)), ":)>a");
}

#[test]
fn integers_that_f32_would_round_are_rejected() {
    let directory = create_directory();
    let arguments = "--edges edges.csv --nodes nodes.parquet";
    let decimals = Decimal128Array::from(vec![100, 1 << 40, 7_000_000_100]);
    for column in [
        build_integers(&[1, 1 << 40, 70_000_001]),
        Arc::new(UInt64Array::from(vec![1, 1 << 63, u64::MAX])),
        Arc::new(decimals.with_precision_and_scale(20, 2).unwrap()),
    ] {
        directory.write_parquet(
            "nodes.parquet",
            vec![("id", build_integers(&[1, 2, 3])), ("account", column)],
        );
        directory.ingest(arguments).assert_error_contains(&[
            "row 2",
            "\"account\"",
            "round",
            "--dtype f32",
        ]);
        assert_eq!(
            directory.ingest_contents(&format!("{arguments} --dtype f32"))["1"].features,
            [1.0]
        );
    }
    for cell in
        ["70000001", "-16777217", "\"[1, 16777217]\"", "\"16,777,217\"", "1152921504606846977"]
    {
        directory.write("nodes.csv", format!("id,account\n1,{cell}\n2,{cell}\n3,{cell}\n"));
        directory.ingest(TABLES).assert_error_contains(&[
            "nodes.csv, line 2",
            "round",
            "--dtype f32",
        ]);
    }
    directory.write("nodes.csv", "id,f\n1,1099511627776\n2,70000001.5\n3,1e30\n");
    assert_eq!(
        list_features(&directory.ingest_contents(TABLES)),
        [2f32.powi(40), 70_000_000.0, 1e30]
    );

    directory.write("nodes.csv", "id,label\n1,1\n2,16777217\n3,16777216\n");
    let values = format!("{TABLES} --label-kind value");
    directory.ingest(&values).assert_error_contains(&["line 3", "round the integer 16777217"]);
    directory.ingest(&format!("{values} --dtype f32")).assert_success();
    directory.write("nodes.csv", "id,label\n1,a\n2,16777217\n3,16777216\n");
    directory.ingest(TABLES).assert_error_contains(&["line 3", "--label-kind name"]);
}

#[test]
fn decimal_ids_are_exact() {
    let directory = TestDirectory::default();
    let build_narrow = |value: i128, scale| -> ArrayRef {
        Arc::new(Decimal128Array::from(vec![value]).with_precision_and_scale(38, scale).unwrap())
    };
    let build_wide = |value: i128, scale| -> ArrayRef {
        let value = <Decimal256Type as ArrowPrimitiveType>::Native::from_i128(value);
        Arc::new(Decimal256Array::from(vec![value]).with_precision_and_scale(50, scale).unwrap())
    };
    for build in [&build_narrow as &dyn Fn(i128, i8) -> ArrayRef, &build_wide] {
        for (source, scale, expected) in [
            (1234567890123456789, 0, "1234567890123456789>1234567890123456790"),
            (
                123456789012345678901234567,
                0,
                "123456789012345678901234567>123456789012345678901234568",
            ),
            (7040001, 4, "704.0001>704.0002"),
        ] {
            let columns = vec![("src", build(source, scale)), ("dst", build(source + 1, scale))];
            directory.write_parquet("e.parquet", columns);
            assert_eq!(describe_edges(&directory.ingest_contents("--edges e.parquet")), expected);
        }
    }
}

#[test]
fn integral_floats_are_read_as_integer_ids() {
    let directory = TestDirectory::default();
    for (table, expected) in [
        ("src,dst\n1,2.0\n2,3.0\n3,1.0\n2,\n1,3.0\n", "3>1 1>2 1>3 2>3"),
        ("src,dst\n2.0,1\n-5.0,2\n1e+05,-5\n1.0E7,100000\n", "100000>-5 2>1 10000000>100000 -5>2"),
        ("src;dst\n1;2,0\n2;3,0\n", "1>2 2>3"),
        ("1.010000000000000000e+02 1.020000000000000000e+02\n", "101>102"),
        (
            "src,dst\n0704.0001,1001.1000\n1001.1,0704.0001\n",
            "1001.1>0704.0001 0704.0001>1001.1000",
        ),
    ] {
        let contents =
            directory.write("e.csv", table).ingest_contents("--edges e.csv --drop-dangling");
        assert_eq!(describe_edges(&contents), expected);
    }
    directory.write("nodes.csv", "id\n2.0\n1.0\n").write("edges.csv", "src,dst\n1,2\n");
    assert_eq!(describe_edges(&directory.ingest_contents(TABLES)), "1>2");
    for id in ["9007199254740993.0", "1.234567890123456768e+18", "1.23457e+06", "1.23E+11"] {
        directory.write("edges.csv", format!("src,dst\n1,2\n1,{id}\n"));
        for arguments in ["--edges edges.csv", TABLES] {
            let arguments = format!("{arguments} --drop-dangling");
            directory.ingest(&arguments).assert_error_contains(&["line 3", "too large"]);
        }
    }
    let destinations = Arc::new(Float32Array::from(vec![2e7]));
    directory
        .write_parquet("e.parquet", vec![("src", build_floats(&[2e7])), ("dst", destinations)]);
    directory.ingest("--edges e.parquet").assert_error_contains(&["row 0", "too large"]);
}

#[test]
fn nul_bytes_matter_only_in_columns_that_are_read() {
    let directory = create_directory();
    directory.write("nodes.csv", "1\tAda North\n2\tRen\0\0e South\n3\tCy East\n");
    assert_eq!(describe_edges(&directory.ingest_contents(TABLES)), "1>2 2>3");
    directory.ingest(&format!("{TABLES} --id-column 1")).assert_error_contains(&["line 2", "NUL"]);
    directory
        .write("nodes.csv", "1\0\n\x002\0\n\0")
        .ingest(TABLES)
        .assert_error_contains(&["line 1", "not text"]);
}

/// Returns the exact values of the three dates in `file`, by reading them as class names.
fn read_dates(directory: &TestDirectory, file: &str) -> Vec<String> {
    directory.write("nodes.csv", "id\n1\n2\n3\n");
    let contents =
        directory.ingest_contents(&format!("{TABLES} --labels {file} --label-kind name"));
    list_classes(&contents).into_iter().map(String::from).collect()
}

#[test]
fn dates_in_binary_files_are_exact() {
    let directory = create_directory();
    let far_date = "253402214400 s and 0 ns after 1970";
    let days = ["1969-12-31T00:00:00Z", "", far_date];
    let build_ticks = |per_day: i64| vec![Some(-per_day), None, Some(2_932_896 * per_day)];
    let nanoseconds = ["1969-12-31T23:59:59.999999999Z", "", "2023-11-14T22:13:20.000000001Z"];
    let columns: [(ArrayRef, _); _] = [
        (Arc::new(Date32Array::from(vec![Some(-1), None, Some(2_932_896)])), days),
        (Arc::new(Date64Array::from(build_ticks(86_400_000))), days),
        (Arc::new(TimestampSecondArray::from(build_ticks(86_400))), days),
        (Arc::new(TimestampMicrosecondArray::from(build_ticks(86_400_000_000))), days),
        (
            Arc::new(TimestampNanosecondArray::from(vec![
                Some(-1),
                None,
                Some(1_700_000_000_000_000_001),
            ])),
            nanoseconds,
        ),
    ];
    for (column, expected) in columns {
        directory.write_parquet("dates.parquet", vec![("time", column)]);
        assert_eq!(read_dates(&directory, "dates.parquet"), expected);
    }
    for (dtype, ticks, expected) in [
        ("<M8[D]", [-1, i64::MIN, 2_932_896], days),
        ("<M8[h]", [-24, i64::MIN, 24 * 2_932_896], days),
        ("<M8[ns]", [-1, i64::MIN, 1_700_000_000_000_000_001], nanoseconds),
    ] {
        write_npy_bytes(
            directory.path("dates.npy"),
            dtype,
            false,
            &[3],
            bytemuck::cast_slice(&ticks),
        );
        assert_eq!(read_dates(&directory, "dates.npy"), expected);
    }
    directory
        .ingest(&format!("{TABLES} --features dates.npy"))
        .assert_error_contains(&["dates, not numbers"]);

    // INT96 holds the nanoseconds of the day, then the Julian day.
    let schema = parse_message_type("message dates { optional int96 time; }").unwrap();
    let mut writer =
        SerializedFileWriter::new(Vec::new(), schema.into(), Default::default()).unwrap();
    let mut row_group = writer.next_row_group().unwrap();
    let mut column = row_group.next_column().unwrap().unwrap();
    let values = [1_721_426, 2_440_588 + 2_932_896].map(|day| Int96::from(vec![7, 0, day]));
    column.typed::<Int96Type>().write_batch(&values, Some(&[1, 0, 1]), None).unwrap();
    column.close().unwrap();
    row_group.close().unwrap();
    directory.write("dates.parquet", writer.into_inner().unwrap());
    assert_eq!(
        read_dates(&directory, "dates.parquet"),
        ["0001-01-01T00:00:00.000000007Z", "", "253402214400 s and 7 ns after 1970"]
    );
}

#[test]
fn sparse_integers_that_f32_would_round_are_rejected() {
    let directory = TestDirectory::default();
    let matrix = "%%MatrixMarket matrix coordinate integer general\n2 2 2\n1 2 70000001\n2 1 3\n";
    directory.write("matrix.mtx", matrix).write("edges.csv", "src,dst\n0,1\n");
    directory
        .ingest("--edges edges.csv --features matrix.mtx")
        .assert_error_contains(&["70000001"]);
    directory.ingest("--edges edges.csv --features matrix.mtx --dtype f32").assert_success();
    directory.ingest("--edges matrix.mtx").assert_success();
}
