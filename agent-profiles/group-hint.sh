#!/bin/sh
# shellcheck disable=SC2043
# Stands before chgrp, chown, cp and setfacl in the jail of a user who has several groups. When one
# fails over such a group, the kernel says only "Invalid argument". This adds the cause and the remedy.
program=@PROGRAM@
named=
for word; do
    if [ "${0##*/}" = cp ]; then
        case $word in
        --archive | --preserve* | -[ap]* | -[!-]*[ap]*) named=GROUP ;;
        esac
        continue
    fi
    for group in @GROUPS@; do
        case :$word: in
        *[:,=]"$group"[:,]*) named=$group ;;
        esac
    done
done
if [ -z "$named" ]; then
    exec "$program" "$@"
fi
"$program" "$@" && exit
status=$?
echo "agent-sandbox: if that was \"Invalid argument\": the kernel lets a jail name only one of your groups, in an owner or an ACL." \
    "Start it after \`newgrp $named\`, or do this step outside. A directory's setgid bit and default ACL still apply to new files." >&2
exit $status
