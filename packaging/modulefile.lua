-- For Lmod. It finds the program from its own place in the unpacked tarball.
local prefix = myFileName():match("(.*)/modulefiles/")

whatis("Name: agent-sandbox")
whatis("Version: @VERSION@")
whatis("Description: @SUMMARY@")
help("Run `agent-sandbox doctor` to see what this node can enforce, and `man agent-sandbox` for the options.")

prepend_path("PATH", pathJoin(prefix, "bin"))
prepend_path("MANPATH", pathJoin(prefix, "share/man"))
