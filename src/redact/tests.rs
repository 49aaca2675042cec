use serde_json::json;

use super::*;

fn redactor(variables: &[(&str, &str)], arguments: &[&str]) -> Redactor {
    let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
    Redactor::new(variables, &arguments.iter().map(|&word| word.into()).collect::<Vec<_>>())
}

#[test]
fn secrets_go_and_the_text_around_them_stays() {
    let random = "aB3".repeat(12);
    let redactor = redactor(&[], &[]);
    for (template, secret) in [
        ("\x1b[32m§\x1b[0m", &*format!("hf_{random}")),
        ("cloning with § now", &format!("ghp_{random}")),
        ("(§)", &format!("sk-proj-{random}")),
        ("id §.", &format!("AKIA{}", "A2".repeat(8))),
        ("jwt §", &format!("eyJ{random}.eyJ{random}.{random}")),
        ("postgres://me:§@db/x", "pass9word8"),
        ("redis://:§@localhost:6379", "p@ss!"),
        ("s3://me:§@bucket/x", "1sé/cr#e?t"),
        ("https://§@git.example/x.git", &random),
        ("https://bucket.example/f?X-Amz-Signature=§&n=1", "0f3a".repeat(16).as_str()),
        ("{'Authorization': 'Bearer §'}", "abc.def.ghi"),
        ("train.py --token § --lr 3", "s3cr3t"),
        ("train.py --hub_token=§", "swordfish"),
        ("['train.py', '--api-key', '§', '--lr']", "swordfish"),
        ("Namespace(hf_token='§', lr=3)", "open sesame"),
        (r#"{"apiKey": "§", "n": 1}"#, "swordfish"),
        (r#""{\"password\": \"§\"}""#, "swordfish"),
        ("PGPASSWORD=§ psql", "123456"),
        ("host=db password=§ user=me", "swordfish"),
        ("WANDB_API_KEY: §", "f00dfeed".repeat(5).as_str()),
        ("mysql://root:§@db", "p@ss/w0rd"),
        ("password=§ next", "ab;cd&ef12"),
        ("Server=db;Password=§;User=me", "swordfish"),
        ("Config(password=§)", "sword2fish"),
        (r#"password="§""#, r#"ab\"cdefgh12"#),
        ("token=b'§'", &random),
        ("https://maps.example/?q=1&key=§", "Ab12Cd34Ef56Gh78"),
        ("  wandb_key ........ §", "f00dfeed".repeat(5).as_str()),
        ("https://hooks.slack.com/services/§", "T0000/B0000/aB3aB3aB3aB3"),
        ("注意 token: §", &random),
        ("wandb login --relogin §", "f00dfeed".repeat(5).as_str()),
    ] {
        let redacted = redactor.text(&template.replace('§', secret)).into_owned();
        assert_eq!(redacted, template.replace('§', MARK));
        assert_eq!(redactor.text(&redacted), redacted);
    }
    let coloured = "\x1b[33mpassword\x1b[0m: \x1b[32mS3cr3tPw99\x1b[0m";
    assert_eq!(redactor.text(coloured), format!("password: {MARK}"));
}

#[test]
fn ordinary_text_is_left_alone() {
    let variables = [
        ("TOKENIZERS_PARALLELISM", "false"),
        ("MAX_TOKENS", "1000000"),
        ("TIME_PER_TOKEN", "0.1250"),
        ("EOS_TOKEN", "endoftext"),
        ("TEXT_KEY", "sentence"),
        ("HF_TOKEN_PATH", "/no/such/a1b2c3d4e5f6g7"),
        ("PWD", "/home/me/project"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/"),
    ];
    let redactor = redactor(&variables, &["--max-tokens", "1000000", "--tokenizer", "gpt2-large"]);
    for text in [
        "--max-tokens 512 --tokenizer gpt2-large --eos-token '</s>' --key input_ids --max-token 9",
        "TOKENIZERS_PARALLELISM=false MAX_TOKENS=1000000 0.1250 endoftext sentence /home/me/project",
        "/no/such/a1b2c3d4e5f6g7",
        "pad_token='[PAD]', eos_token_id=50256, hub_token=None, use_auth_token=True",
        "hub_token=<HUB_TOKEN>, next token: 1234, ms/token: 12.5, Unexpected token: world",
        "Missing key: transformer.h.0.attn.c_attn.weight, key=model.layers.31.mlp",
        "time_per_token: 1.234567890123e-05, eod_token ........ 50256",
        "\x1b[32mloss\x1b[0m: 2.5",
        "forward pass: 12.5ms, FIRST_PASS=encoder1",
        "    login(token=args.hub_token, password=password, api_key=os.environ['KEY'])",
        "    password = getpass()",
        "    if password == other:",
        "usage: train.py [--token TOKEN] [--password PASSWORD]; pass --token to log in",
        "export HF_TOKEN=$HF_TOKEN",
        "tcp://127.0.0.1:29500 ssh://git@host:22/x https://host:8080/@me http://h:1?to=me@x",
        "hf_hub_download task-specific-adapter-for-summaries sk-learn-compatible-estimators",
        "commit 9980e3f1c2d4b5a69788796a5b4c3d2e1f001122",
    ] {
        assert_eq!(redactor.text(text), text);
    }
}

#[test]
fn values_from_the_environment_and_the_arguments_go_wherever_they_appear() {
    let variables = [
        ("WANDB_API_KEY", "f00dfeed"),
        ("NEPTUNE_TOKEN", "swordfish"),
        ("MYSQL_PWD", "letmein"),
        ("SERVICE_KEY_2", "a1b2c3d4e5f6"),
        ("DATABASE_URL", "postgres://me:pass9word8@db/x"),
        ("SSH_PRIVATE_KEY", "firstline\nsecondline\n"),
    ];
    let arguments =
        ["env", "HF_TOKEN=tokenone", "x", "--token", "tokentwo", "a --password=hunter2"];
    let text =
        "f00dfeed swordfish letmein a1b2c3d4e5f6 pass9word8 secondline tokenone tokentwo hunter2";
    assert_eq!(redactor(&variables, &arguments).text(text), [MARK; 9].join(" "));
}

#[test]
fn a_config_loses_its_secrets_by_key_and_by_form() {
    let config = |secret: &str| {
        let path = [format!("s3://me:{secret}@bucket/x")];
        json!({"model": {"hf_token": secret, "eos_token": "end"}, "data": {"path": path, "n": 1}})
    };
    let mut redacted = config("swordfish");
    redactor(&[], &[]).json("", &mut redacted);
    assert_eq!(redacted, config(MARK));
}

#[test]
fn a_graph_breaks_reason_is_redacted() {
    use crate::protocol::{Compilation, Event, GraphBreak};

    let reason = "Call to print('https://me:hunter2hunter2@example.com')".into();
    let breaks = vec![GraphBreak { reason, ..GraphBreak::default() }];
    let mut sent = Event::Compilation(Compilation { breaks, ..Compilation::default() });
    super::event(&mut sent);
    assert!(!format!("{sent:?}").contains("hunter2"), "{sent:?}");
}
