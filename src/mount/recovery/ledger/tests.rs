use std::io::Write;
use std::os::unix::fs::MetadataExt;

use super::*;

fn file_of(bytes: &[u8]) -> File {
    // As the real one is. A disk's filesystem would count blocks of its own.
    let flags = rustix::fs::MemfdFlags::CLOEXEC;
    let mut file = File::from(rustix::fs::memfd_create("ledger", flags).unwrap());
    file.write_all(bytes).unwrap();
    file
}

fn read(file: &File) -> Result<Vec<String>> {
    let (_, records) = Ledger::open(file.try_clone().unwrap(), 1)?;
    let (rows, records): (Vec<_>, Vec<_>) = records.into_iter().unzip();
    std::mem::forget(rows);
    Ok(records.iter().map(|record| format!("{record:?}")).collect())
}

fn events(len: u64) -> Record {
    Record::Events { handle: len, cursor: (0..len).map(|it| (it, u64::MAX)).collect() }
}

#[test]
fn records_grow_shrink_and_go_without_harm_to_each_other() {
    let (file, mut rng) = (file_of(&[]), fastrand::Rng::with_seed(1));
    let (ledger, _) = Ledger::open(file.try_clone().unwrap(), 1).unwrap();
    let mut rows = Vec::from_iter((0..40).map(|_| None::<(Row, u64)>));
    for _ in 0..500 {
        let (place, len) = (&mut rows[rng.usize(..40)], rng.u64(..100));
        let mut row = place.take().map_or_else(|| ledger.blank_row(), |(row, _)| row);
        if len > 20 || len % 2 == 0 {
            row.write(&events(len));
            *place = Some((row, len));
        } else {
            drop(row);
        }
        ledger.shrink();
        let mut expected =
            Vec::from_iter(rows.iter().flatten().map(|it| format!("{:?}", events(it.1))));
        let mut found = read(&file).unwrap();
        expected.sort();
        found.sort();
        assert_eq!(found, expected);
    }
    drop(rows);
    ledger.shrink();
    assert_eq!(file.metadata().unwrap().blocks() * 512, PAGE as u64);
}

#[test]
fn a_damaged_or_incomplete_state_is_refused_and_left_as_it_is() {
    let file = file_of(&[]);
    std::mem::forget(Ledger::open(file.try_clone().unwrap(), 1).unwrap().0.add(&events(3)));
    for (offset, byte, words) in
        [(IS_INCOMPLETE, 1, "incomplete"), (0, 0, "damaged"), (PAGE + 8, 99, "damaged")]
    {
        let mut old = [0];
        file.read_exact_at(&mut old, offset as u64).unwrap();
        file.write_all_at(&[byte], offset as u64).unwrap();
        assert!(read(&file).unwrap_err().to_string().contains(words), "{words}");
        file.write_all_at(&old, offset as u64).unwrap();
        assert_eq!(read(&file).unwrap(), [format!("{:?}", events(3))]);
    }
}
