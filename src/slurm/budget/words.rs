//! Reads times, counts, lists and resources as Slurm writes them.

use crate::policy::budget::HOUR;

/// Stands for no time limit. Slurm itself then plans with a year.
pub const UNLIMITED: u64 = 365 * 24 * HOUR;
/// Twice the greatest `MaxArraySize`.
const MAX_TASKS: usize = 8_000_000;

/// Seconds, from `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`.
pub fn seconds(text: &str) -> Option<u64> {
    if ["unlimited", "infinite", "-1"].contains(&text.to_lowercase().as_str()) {
        return Some(UNLIMITED);
    }
    let (days, rest) = text.split_once('-').map_or((None, text), |(days, rest)| (Some(days), rest));
    let parts: Vec<u64> = rest.split(':').map(digits).collect::<Option<_>>()?;
    let units: &[u64] = match (days, parts.len()) {
        (_, 4..) => return None,
        (None, 1 | 2) => &[60, 1],
        _ => &[HOUR, 60, 1],
    };
    let within_day: u64 = parts.iter().zip(units).map(|(part, unit)| part * unit).sum();
    Some((days.map_or(Some(0), digits)? * 24 * HOUR + within_day).min(UNLIMITED))
}

/// A job's time limit. Slurm rounds it up to a minute, and takes 0 for none.
pub fn time_limit(text: &str) -> Option<u64> {
    seconds(text).map(|time| if time == 0 { UNLIMITED } else { time.next_multiple_of(60) })
}

/// Slurm's own numbers have 32 bits.
fn digits(text: &str) -> Option<u64> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse::<u32>().ok().filter(|_| is_plain).map(u64::from)
}

/// A number that may end in `k`, `m`, `g`, `t` or `p`.
pub fn count(text: &str) -> Option<u64> {
    let lower = text.to_ascii_lowercase();
    let power = lower.chars().last().and_then(|last| "kmgtp".find(last)).map_or(0, |at| at + 1);
    let number = digits(&lower[..lower.len() - power.min(1)])?;
    Some(number.saturating_mul(1 << (10 * power)))
}

/// A size of memory, which is in megabytes unless it has a unit.
pub fn megabytes(text: &str) -> Option<u64> {
    let in_bytes = || count(text.trim_end_matches(['b', 'B'])).map(|bytes| bytes.div_ceil(1 << 20));
    digits(text).or_else(in_bytes)
}

/// The greatest number in `2`, `2-4`, `1,2,4` or `1-9:2`.
pub fn greatest(text: &str) -> Option<u64> {
    let ranges = text.split(',').map(|range| range.split(':').next().unwrap_or_default());
    ranges.flat_map(|range| range.split('-')).try_fold(0, |most, word| Some(count(word)?.max(most)))
}

/// The indices in `1-9:2,12%4`, sorted.
pub fn array_tasks(text: &str) -> Option<Vec<u32>> {
    let mut tasks = Vec::new();
    for item in text.split('%').next()?.trim_matches(['[', ']']).split(',') {
        let (range, step) = item.split_once(':').unwrap_or((item, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let step = digits(step).filter(|&step| step > 0)?;
        let range = (digits(first)? as u32..=digits(last)? as u32).step_by(step as usize);
        if !(1..=MAX_TASKS - tasks.len()).contains(&range.size_hint().0) {
            return None;
        }
        tasks.extend(range);
    }
    tasks.sort_unstable();
    tasks.dedup();
    Some(tasks)
}

/// How many hosts `a[1-3,7]b[1-2],c` names, at most.
pub fn host_count(list: &str) -> Option<u64> {
    let (mut total, mut of_name) = (0u64, 1u64);
    for (index, part) in list.split(['[', ']']).enumerate() {
        if index % 2 == 1 {
            let size = |range: &str| {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                Some(digits(last)?.checked_sub(digits(first)?)? + 1)
            };
            of_name = of_name.saturating_mul(part.split(',').map(size).sum::<Option<u64>>()?);
            continue;
        }
        for _ in part.matches([',', ' ']) {
            total = total.saturating_add(std::mem::replace(&mut of_name, 1));
        }
    }
    Some(total.saturating_add(of_name))
}

/// One item of a list such as `gres/gpu:a100=2,cpu=4` or `gpu:2(S:0,1)`.
struct Resource<'a> {
    name: &'a str,
    has_type: bool,
    count: u64,
}

fn resources(list: &str) -> impl Iterator<Item = Resource<'_>> {
    let outside_brackets = list.split(['(', ')']).step_by(2);
    outside_brackets.flat_map(|part| part.split(',')).map(|item| {
        let item = item.trim();
        let item = item.strip_prefix("gres/").or(item.strip_prefix("gres:")).unwrap_or(item);
        let parts = Vec::from_iter(item.split([':', '=']));
        let given = parts[1..].last().and_then(|last| count(last.trim().trim_start_matches('+')));
        let has_type = parts.len() > 1 + usize::from(given.is_some());
        Resource { name: parts[0], has_type, count: given.unwrap_or(1) }
    })
}

/// How many of this resource a list names, or `None` if it does not name it.
pub fn amount(list: &str, name: &str) -> Option<u64> {
    let named = resources(list).filter(|resource| resource.name.eq_ignore_ascii_case(name));
    named.map(|resource| resource.count).reduce(u64::saturating_add)
}

/// The GPUs in a list of generic resources. A share of one counts as the whole.
pub fn gpus(list: &str) -> u64 {
    let has_share = ["shard", "mps"].iter().any(|name| amount(list, name) > Some(0));
    amount(list, "gpu").unwrap_or(0).max(has_share.into())
}

/// The GPUs in a job's TRES, which may list them once without their type and once with it.
pub fn tracked_gpus(list: &str) -> Option<u64> {
    let total = resources(list).find(|resource| resource.name == "gpu" && !resource.has_type);
    total.map(|resource| resource.count).or_else(|| amount(list, "gpu"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_mean_what_they_mean_to_slurm() {
        let times = ["90", "89:01", "1:30:00", "0-1:30", "0-1:29:30", "2-0", "0", "INFINITE"];
        let limits = [5400, 5400, 5400, 5400, 5400, 48 * HOUR, UNLIMITED, UNLIMITED];
        assert_eq!(times.map(time_limit), limits.map(Some));
        assert_eq!(["1h", "1:2:3:4", "", "+5", "1-", "4294967297"].map(time_limit), [None; 6]);
        assert_eq!(["2-4", "1,8,2", "1-9:12", "1k"].map(greatest), [4, 8, 9, 1024].map(Some));
        assert_eq!(["500", "2G", "2gb", "1500K"].map(megabytes), [500, 2048, 2048, 2].map(Some));
        assert_eq!(array_tasks("0-9:4,4,12%2"), Some(vec![0, 4, 8, 12]));
        assert_eq!(
            ["1-3:0", "5-1", "0-4000000000", "1,4,..."].map(array_tasks),
            [const { None }; 4]
        );
        assert_eq!(["n1", "a[1-3,7]b[1-2],c", "a b"].map(host_count), [1, 9, 2].map(Some));
        let lists =
            ["gpu", "gpu:k80", "gres:gpu:a:2,gpu:b:1", "gpu:4(S:0,1),gpumem:9", "shard:7", "nic:2"];
        assert_eq!(lists.map(gpus), [1, 1, 3, 4, 1, 0]);
        let lists = ["cpu=2,gres/gpu:a=1,gres/gpu=3", "gres/gpu:a=1,gres/gpu:b=1", "cpu=2"];
        assert_eq!(lists.map(tracked_gpus), [Some(3), Some(2), None]);
    }
}
