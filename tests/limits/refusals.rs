//! Past each limit comes an error that names it.

use sateen::runtime::Error::OutOfMemory;
use sateen::{Array, DType, Device, Dim, Error, Graph, Program, Tensor, files};

use crate::compiler;

#[track_caller]
fn refused(text: &str, expected: &str) {
    match compiler().compile(&Program::from_text("model.mlir", text), &Device::cpu()) {
        Err(Error::Program(error)) => assert!(error.message().contains(expected), "{error}"),
        other => panic!("expected '{expected}', got {other:?}"),
    }
}

fn with_attribute(attribute: &str) -> String {
    format!("func.func @f(%x: tensor<f32> {{graph.name = {attribute}}}) {{ return }}")
}

#[test]
fn text_has_a_limit_on_its_size_and_its_values() {
    refused(&" ".repeat((256 << 20) + 1), "more than 268435456 bytes");
    let endless = Program::read("/dev/zero").unwrap_err().to_string();
    assert_eq!(endless, "/dev/zero: graph text has at most 268435456 bytes");
    refused(&(0..=1_000_000).map(|value| format!("%{value}")).collect::<String>(), "more than 1000000 values");
}

#[test]
fn a_built_graph_has_the_same_limits() {
    let graph = Graph::new("f");
    let x = graph.input("x", DType::F32, [Dim::ANY]);
    let refusal = |result: Tensor| compiler().compile(&graph.finish([result])?, &Device::cpu());
    let refused = |result, expected| {
        let error = refusal(result).unwrap_err().to_string();
        assert!(error.starts_with(file!()) && error.contains(expected), "{error}");
    };
    refused((0..32).fold(x.clone(), |x, _| x.unsqueeze(0)), "33 axes, and the limit is 32");
    refused((0..4000).fold(x.clone(), |x, _| x.slice(0, -9..7)), "nests more than 1000 deep");
    let size = x.dim(0);
    refused(&x * (0..1_000_000).fold(size.clone(), |most, _| most.max(&size)), "more than 1000000 values");
}

#[test]
fn nesting_is_limited_however_it_is_written() {
    let aliases = |count: usize, each: &dyn Fn(usize) -> String| {
        let definitions: String = (0..count).map(|at| format!("#a{} // next\n = {}\n", at + 1, each(at))).collect();
        format!("#a0 = 1\n{definitions}{}", with_attribute(&format!("#a{count}")))
    };
    refused(&aliases(150, &|at| format!("[#a{at}]")), "graph.name must be a string");
    refused(&aliases(100_000, &|at| format!("[#a{at}]")), "brackets nest more than 200 deep");
    refused(&aliases(60, &|at| format!("[#a{at}, #a{at}]")), "with its aliases written out");
    refused(&format!("// a comment ends here:\r{}", with_attribute(&"[".repeat(1000))), "brackets nest");
    refused(&with_attribute(&format!("affine_map<(d0) -> ({}d0)>", "-".repeat(5_000_000))), "more than 1000 tokens");
    refused(&with_attribute(&format!("{}]", "[affine_set<(d0) : (d0 >= 0)>, ".repeat(1000))), "brackets nest");
    refused("func.func @f(%x: tensor<f32>) { return %x#4000000000 : tensor<f32> }", "at most four digits");
}

#[test]
fn brackets_in_strings_and_comments_do_not_count() {
    let brackets = "([{<".repeat(300);
    let text = format!("// {brackets}\n{}", with_attribute(&format!("\"\\\\\\\"{brackets}\"")));
    let executable = compiler().compile(&Program::from_text("model.mlir", text), &Device::cpu()).unwrap();
    assert_eq!(executable.signature().arguments[0].name, Some(format!("\\\"{brackets}")));
}

#[test]
fn rank_is_limited_in_text_and_in_files() {
    refused(&format!("func.func @f(%x: tensor<{}f32>) {{ return }}", "1x".repeat(33)), "33 axes, and the limit is 32");
    let file = tempfile::NamedTempFile::new().unwrap();
    let error = files::write_npy(&file, &Array::zeros(DType::U8, &[1; 30_000], &Device::cpu()).unwrap()).unwrap_err();
    assert!(error.to_string().ends_with("a tensor has 30000 axes, and the limit is 32"), "{error}");
    let header = format!("{{'descr': '|u1', 'fortran_order': True, 'shape': ({})}}", "1,".repeat(33));
    std::fs::write(&file, [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header.as_bytes(), &[0]].concat())
        .unwrap();
    assert!(files::open_npy(&file).unwrap_err().to_string().ends_with("33 axes, and the limit is 32"));
}

#[test]
fn memory_that_is_not_there_is_an_error() {
    for name in ["cpu", "sim:sm_80"] {
        let device = sateen::open_device(name).unwrap();
        for bytes in [1 << 50, isize::MAX as usize] {
            assert!(matches!(Array::zeros(DType::U8, &[bytes], &device), Err(OutOfMemory { .. })), "{name}");
        }
        let repeated = Array::zeros(DType::F32, &[], &device).unwrap().view(&[1 << 50], &[0], 0).unwrap();
        assert!(matches!(repeated.to_vec::<f32>(), Err(OutOfMemory { .. })), "{name}");
        let error = Array::zeros(DType::F32, &[1 << 31, 1 << 31], &device).unwrap_err().to_string();
        assert!(error.contains("overflows 63 bits"), "{error}");
    }
}
