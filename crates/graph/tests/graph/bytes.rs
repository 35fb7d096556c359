use pewter_graph::Bytes;

#[test]
fn sizes_are_read_as_people_type_them() {
    for (text, bytes) in
        [("512MiB", 512 << 20), (" 1.5 gib", 3 << 29), ("2G", 2 << 30), ("3GB", 3_000_000_000), ("7B", 7)]
    {
        assert_eq!(text.parse(), Ok(Bytes(bytes)), "{text}");
    }
    for text in ["", "512", "0MiB", "-1GiB", "1,5GiB", "GiB", "4 gigs", "infGiB", "2é"] {
        assert!(text.parse::<Bytes>().unwrap_err().contains("write it as 512MiB"), "{text}");
    }
}

#[test]
fn sizes_are_shown_in_binary_units() {
    let shown = [0, 1023, 1536, 5 << 20, 3 << 29].map(|bytes| Bytes(bytes).to_string());
    assert_eq!(shown, ["0 B", "1023 B", "1.5 KiB", "5.0 MiB", "1.50 GiB"]);
}
