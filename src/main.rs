fn main() -> std::process::ExitCode {
    agent_sandbox::main()
}
