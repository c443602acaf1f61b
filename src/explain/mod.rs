//! Says what a jail may do and why, from the very policy and plan that a launch uses.

mod answer;
mod explainer;
mod summary;
mod verdict;

pub use answer::{Answer, Question};
pub use explainer::Explainer;

impl Explainer<'_> {
    pub fn answer(&self, question: &Question) -> Result<Answer, String> {
        Ok(match question {
            Question::Summary => Answer::Summary(self.summary()),
            Question::Path(path) => Answer::Verdict(self.on_path(path)),
            Question::Host(host) => Answer::Verdict(self.on_host(host)?),
            Question::Variable(name) => Answer::Verdict(self.on_variable(name)),
        })
    }
}
