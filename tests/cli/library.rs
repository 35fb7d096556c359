use pewter::{ErrorKind, FinishReason, LoadOptions, Message, Model, Piece, Reply, Request};

use crate::support::{Home, Run, has_gpu, ids, llama};

fn load(device: &str) -> Model {
    LoadOptions::new().device(device).threads(1).context(128).load(llama()).unwrap()
}

fn request(prompt: &str) -> Request {
    Request::new(prompt).temperature(1.0).seed(5).max_tokens(16)
}

fn tokens(mut reply: Reply) -> Vec<u32> {
    reply.text().unwrap();
    reply.tokens().into()
}

#[test]
fn it_writes_what_the_command_does() {
    let options = "--temp 1.2 --top-k 20 --top-p 0.9 --min-p 0.01 --repeat-penalty 1.2 --seed 9 -n 20";
    let expected =
        Home::new().pewter(&format!("generate hi --system terse --device cpu --json {options}")).json();
    let request = Request::chat([Message::system("terse"), Message::user("hi")]).temperature(1.2).top_k(20);
    let request = request.top_p(0.9).min_p(0.01).repeat_penalty(1.2).seed(9).max_tokens(20);
    // The reply outlives its model.
    let mut reply = load("cpu").generate(&request).unwrap();
    assert_eq!(reply.finish_reason(), None);
    let pieces = Vec::from_iter(reply.by_ref().map(|piece| match piece.unwrap() {
        Piece::Text(text) if !text.is_empty() => text,
        other => panic!("{other:?}"),
    }));
    assert!(pieces.len() > 1);
    assert_eq!(pieces.concat(), expected["text"].as_str().unwrap());
    assert_eq!(reply.tokens(), ids(&expected["tokens"]));
    assert_eq!(reply.prompt_tokens(), expected["prompt_tokens"]);
    assert_eq!(reply.finish_reason(), Some(FinishReason::Length));
    assert!(reply.next().is_none());
}

#[test]
fn replies_at_once_equal_each_alone() {
    for device in ["cpu", "gpu"].into_iter().filter(|&device| device == "cpu" || has_gpu()) {
        let model = load(device);
        let start = |prompt| model.generate(&request(prompt)).unwrap();
        let prompts = ["one", "another", "a third"];
        let alone = prompts.map(|prompt| tokens(start(prompt)));
        assert_ne!(alone[0], alone[1]);

        let mut replies = prompts.map(start);
        for turn in 0..15 {
            replies[turn % 3].next().transpose().unwrap();
            start("abandoned").next().transpose().unwrap();
        }
        assert_eq!(replies.map(tokens), alone, "on one thread of {device}");

        let threaded = std::thread::scope(|scope| {
            let model = &model;
            let spawn = |prompt| scope.spawn(move || model.generate(&request(prompt)).unwrap());
            let replies = prompts.map(spawn).map(|thread| thread.join().unwrap());
            replies.map(|reply| scope.spawn(|| tokens(reply))).map(|thread| thread.join().unwrap())
        });
        assert_eq!(threaded, alone, "on three threads of {device}");
    }
}

#[test]
fn errors_have_kinds() {
    let kind = |options: LoadOptions| options.load(llama()).unwrap_err().kind();
    assert_eq!(Model::load(llama().join("missing.gguf")).unwrap_err().kind(), ErrorKind::Model);
    assert_eq!(kind(LoadOptions::new().device("gpu:99")), ErrorKind::Device);
    assert_eq!(kind(LoadOptions::new().device("gpu:x")), ErrorKind::InvalidInput);
    assert_eq!(kind(LoadOptions::new().context(0)), ErrorKind::InvalidInput);

    let model = load("cpu");
    let kind = |request: Request| model.generate(&request).unwrap_err().kind();
    assert_eq!(kind(request(&"long ".repeat(200))), ErrorKind::ContextExceeded);
    for wrong in [request("hi").top_p(2.0), request("hi").stop(""), Request::chat([]), Request::raw("")] {
        assert_eq!(kind(wrong), ErrorKind::InvalidInput);
    }
}

#[test]
fn weights_that_are_written_over_end_a_reply() {
    let home = Home::with_model();
    let model = LoadOptions::new().device("cpu").threads(1).load(home.path("model")).unwrap();
    let mut reply = model.generate(&request("hi")).unwrap();
    let mut weights =
        std::fs::File::options().append(true).open(home.path("model/model.safetensors")).unwrap();
    std::io::Write::write_all(&mut weights, b"more").unwrap();
    let error = reply.text().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Model && error.to_string().contains("model.safetensors was written over")
    );
}
