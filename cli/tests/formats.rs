//! What the first release compiled runs in every later one.

use crate::Folder;

/// Written by the first release from the graph text beside it, and never again.
const FORMAT_1: &[u8] = include_bytes!("fixtures/format-1.bundle");

#[test]
fn a_bundle_of_format_1_runs_on_each_target_and_a_newer_one_is_refused() {
    let folder = Folder::new();
    folder.write("kept.bundle", FORMAT_1);
    // Small whole numbers make every result exact.
    folder.python(
        "x, w = np.random.default_rng(1).integers(-2, 3, (2, 128, 128)).astype('f2')
sums = np.arange(12, dtype='f4').reshape(3, 4)
np.savez('given', x=x, w=w, sums=sums)
np.save('good', [127, 0, -9]); np.save('bad', [0, 128, 1]); np.save('few', [0])
np.save('expected', sums + (x.astype('f8') @ w)[[127, 0, -9], 30:34] * [1, -2, 3, 0.5])",
    );
    for device in ["cpu", "sim:sm_80", "sim:sm_90a", "sim:gfx942"] {
        let run = format!("run kept.bundle --device {device} --input given.npz --input");
        folder.run(&format!("{run} good.npy --output {device}"));
        folder.python(&format!("np.testing.assert_array_equal(np.load('{device}/0.npy'), np.load('expected.npy'))"));
        folder.fails(&format!("{run} bad.npy"), 1, "gather has an index out of range");
        folder.fails(&format!("{run} few.npy"), 1, "add cannot match size 3");
    }
    folder.write("newer.bundle", [&FORMAT_1[..8], &u32::MAX.to_le_bytes(), &FORMAT_1[12..]].concat());
    folder.fails("run newer.bundle", 1, "newer.bundle: the bundle has format 4294967295, but this release reads");
}
