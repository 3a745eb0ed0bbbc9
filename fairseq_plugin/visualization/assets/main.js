// Escape first deselects the key, and then unpins the query.
addEventListener("keydown", event => {
  if (event.key === "Escape") commitView(view.key === null ? { isPinned: false } : { key: null });
});
addEventListener("popstate", restoreViewFromUrl);
restoreViewFromUrl();
