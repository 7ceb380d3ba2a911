#include "launcher/job/login.h"

#include <fmt/core.h>

#include "launcher/job/cluster.h"

namespace poseidon::launcher {

Words Login::options() const {
  if (by != By::ssh) return {};
  // For ssh the first value of an option counts. A shared connection made here would end with this job.
  Words words = user_options;
  append(words, {"-o", "BatchMode=yes", "-o", "ConnectTimeout=10", "-o", "ControlMaster=no", "-o", "RequestTTY=no",
                 "-o", "ForwardX11=no"});
  if (!username.empty()) append(words, {"-l", username});
  if (port) append(words, {"-p", std::to_string(*port)});
  if (pem_file.empty()) return words;
  // mpirun also shows these words to each host's shell, unquoted. ssh expands a variable by itself.
  append(words, is_plain(pem_file) ? Words{"-i", pem_file} : Words{"-o", "IdentityFile=${POSEIDON_PEM_FILE}"});
  append(words, {"-o", "IdentitiesOnly=yes"});
  return words;
}

Words Login::command(const std::string& host, const Words& argv) const {
  if (host == this_host) return argv;
  if (by == By::slurm) {
    Words words{"srun",      "--overlap",  "--mpi=none",          "--gres=none",
                "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--nodelist=" + host};
    append(words, argv);
    return words;
  }
  Words words = ssh;
  append(words, options());
  append(words, {host, "exec " + shell_line(argv)});
  return words;
}

std::string Login::explain(const std::string& host, const std::string& complaint) const {
  const auto says = [&](std::string_view text) { return complaint.find(text) != std::string::npos; };
  Words target;
  if (port) target = {"-p", std::to_string(*port)};
  if (!pem_file.empty()) append(target, {"-i", pem_file});
  target.push_back(username.empty() ? host : username + '@' + host);

  const Words lines = split(complaint, '\n');
  const std::string said(lines.empty() ? "ssh gets no answer" : trim(lines.back()));
  std::string remedy = fmt::format("Check that the host is up, and that `ssh {}` works", shell_line(target));
  if (says("IDENTIFICATION HAS CHANGED")) {
    remedy = fmt::format("Its host key has changed. If you expected that, forget the old one with `ssh-keygen -R {}`",
                         shell_quote(port ? fmt::format("[{}]:{}", host, *port) : host));
  } else if (says("Host key verification failed")) {
    remedy = fmt::format("Its host key is not known here. Run `ssh {}` once, and check the key before you accept it",
                         shell_line(target));
  } else if (says("bad permissions")) {
    remedy = fmt::format("Others may read the key, so ssh ignores it. Run `chmod 600 {}`",
                         pem_file.empty() ? "KEY" : shell_quote(pem_file));
  } else if (says("Permission denied") || says("Too many authentication failures")) {
    remedy = fmt::format(
        "psd_run cannot type a password or a passphrase. Install a key with `ssh-copy-id {}`, load it with `ssh-add`, "
        "or correct 'username' and 'pem_file'",
        shell_line(target));
  } else if (says("Could not resolve")) {
    remedy = "Correct the name, or list the host by its address";
  } else if (says("Connection refused")) {
    remedy = "Start sshd there, or set 'ssh_port' to the port that it listens on";
  }
  return fmt::format("cannot log in as {}: {}{} {}", username.empty() ? "ssh's default user" : username, said,
                     said.ends_with('.') ? "" : ".", remedy);
}

}  // namespace poseidon::launcher
